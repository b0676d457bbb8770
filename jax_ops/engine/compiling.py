"""Compiles programs ahead of their use."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from jax.stages import Compiled, Lowered

_THREADS = 4  # the compiler leaves the GIL free, and each run of it takes much memory


def compile_all(programs: Iterable[Lowered]) -> list[Compiled]:
    """In order. `programs` is read on the calling thread, while earlier ones compile."""
    pool = ThreadPoolExecutor(_THREADS, "jax_ops-compiler")
    try:
        return list(pool.map(Lowered.compile, programs))
    finally:
        pool.shutdown(cancel_futures=True)
