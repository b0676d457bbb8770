"""The packages that the command needs only for some files."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needing_pyarrow(file_name: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        remedy = "`pip install pyarrow` adds it, as the extra jax_ops[parquet] does"
        raise ValueError(f"{file_name}: Parquet needs pyarrow ({error}); {remedy}") from None
