"""Writes results: JSON Lines or a NumPy array, to standard output or to a file that appears whole or not at all."""

import contextlib
import errno
import functools
import json
import os
import shutil
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # JSON allows them, and readers split there


def is_same_file(path: str, stream: Any) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.fstat(stream.fileno()))
    except OSError:
        return False


@contextlib.contextmanager
def open_output(path: str | None) -> Iterator[BinaryIO]:
    if path is None or path == "-" or is_same_file(path, sys.stdout):
        yield sys.stdout.buffer
        return
    try:
        is_device = os.path.exists(path) and not os.path.isfile(path)  # or a pipe: it cannot be replaced
        with open(path, "wb") if is_device or not os.path.basename(path) else _replacing(path) as file:
            yield file
    except OSError as error:
        error.filename = error.filename or path
        raise


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[BinaryIO]:
    target = os.path.realpath(path)
    draft = os.path.join(os.path.dirname(target), f".jax-ops-{uuid.uuid4().hex}.part")
    try:
        if os.path.exists(target) and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        with open(draft, "xb") as file:
            if os.path.exists(target):
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        if error.filename == draft:
            error.filename = path
        raise
    finally:
        with contextlib.suppress(OSError):
            os.remove(draft)


def write_json_lines(file: BinaryIO, rows: Iterable[Mapping[str, Any]]) -> None:
    for row in rows:
        line = ", ".join(f'"{name}": {_to_json(value)}' for name, value in row.items())
        file.write(f"{{{line}}}\n".encode(errors="backslashreplace"))  # for half a surrogate pair, that is JSON too


def _to_json(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return _vector_format(len(value)) % tuple(value.tolist())
    text = json.dumps(value, ensure_ascii=False, default=lambda number: float(str(number)))
    return text if text.isascii() else text.translate(_LINE_BREAKS)


@functools.cache
def _vector_format(size: int) -> str:
    return f"[{', '.join(['%.9g'] * size)}]"  # nine digits give the same float32 back


def write_npy(file: BinaryIO, vectors: Iterable[np.ndarray], size: int) -> None:
    def write_header(count: int) -> None:  # NumPy leaves room in it for the count to grow
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (count, size)})

    write_header(0)
    count = 0
    for vector in vectors:
        file.write(np.asarray(vector, "<f4").tobytes())
        count += 1
    file.seek(0)
    write_header(count)
