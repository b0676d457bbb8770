"""Spells results as JSON Lines."""

import functools
import json
from collections.abc import Iterable, Iterator

import numpy as np

from jax_ops.cli.columns import Row

_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # JSON allows them, and readers split there


def json_lines(rows: Iterable[Row]) -> Iterator[str]:
    for row in rows:
        members = ", ".join(f'"{name}": {to_json(value)}' for name, value in row.items())
        yield f"{{{members}}}\n"


def to_json(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"[{spell_vector(value, ', ')}]"
    text = json.dumps(value, ensure_ascii=False, default=lambda number: float(str(number)))
    return text if text.isascii() else text.translate(_LINE_BREAKS)


def spell_vector(vector: np.ndarray, separator: str) -> str:
    return _vector_format(len(vector), separator) % tuple(vector.tolist())


@functools.cache
def _vector_format(size: int, separator: str) -> str:
    return separator.join(["%.9g"] * size)  # nine digits give the same float32 back
