"""Turns the allocator's report into advice."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def out_of_memory_advice(advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:  # JAX raises either, depending on where the allocation fails
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise MemoryError(f"the device is out of memory: {advice}") from error
