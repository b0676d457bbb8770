"""The few shapes that generation compiles, and how much memory it takes."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax

from jax_ops._core import gpus
from jax_ops.engine.generation.pages import PAGE_SIZE, pages_for
from jax_ops.engine.generation.request import Request
from jax_ops.engine.protocol import Limits
from jax_ops.engine.requests import as_count

_LEAST_CAPACITY, _CAPACITIES = 256, 4
_CPU_CACHE_BYTES = 1 << 30
_POOL_SHARE = 0.85  # of the memory that the weights leave; the rest is for activations and logits


class Pace(NamedTuple):
    """How much a device is given at once. Nothing can stop a turn that has begun, so a CPU's are short."""

    steps: int  # of a turn
    batch_sizes: Mapping[int, tuple[int, ...]]  # of the steps, by the rows of the arena
    prefill_tokens: int  # of a turn
    chunk_sizes: tuple[int, ...]
    cached_keys: int  # that the pieces of a chunk may have before them, in all


_CPU_PACE = Pace(1, {4: (1, 4), 16: (4, 16), 64: (4, 16, 64)}, 256, (32, 256), 2048)
_GPU_PACE = Pace(8, {4: (1, 4), 32: (16, 32), 512: (32, 64, 128, 256, 512)}, 16384, (128, 512, 2048, 8192), 16384)
# Without our kernels, the memory of attention is rows x tokens x capacity.
_PADDING_GPU_PACE = Pace(8, {4: (1, 4), 32: (16, 32)}, 2048, (256,), 0)


class Arena(NamedTuple):
    """The sizes that hold for as long as a pool does."""

    rows: int  # the most that decode together
    capacity: int  # the most tokens of one, which is only the width of a page table
    pages: int


class Sizes:
    """
    Attributes:
        budget: The most tokens in a pool, unless one request needs more.
    """

    def __init__(self, limits: Limits, device: jax.Device, weight_bytes: int, budget: int | None) -> None:
        self._limits, is_cpu = limits, device.platform == "cpu"
        self.pace = _CPU_PACE if is_cpu else _GPU_PACE if gpus.run_kernels([device]) else _PADDING_GPU_PACE
        device_bytes = (device.memory_stats() or {}).get("bytes_limit")
        left = max(0, (device_bytes or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")) - weight_bytes)
        self._page_bytes = max(1, PAGE_SIZE * limits.token_bytes)
        self._most_pages = int(_POOL_SHARE * left) // self._page_bytes
        if budget is None:
            budget = max(1, (left // 2 if device_bytes else _CPU_CACHE_BYTES) * PAGE_SIZE // self._page_bytes)
        self.budget = as_count("max_batch_tokens", budget)

    def check_room(self, request: Request) -> None:
        shared = (len(request.prompt) - 1) // PAGE_SIZE
        pages = shared + request.width * (pages_for(request.most_cached) - shared)
        if pages > self._most_pages:
            needed, room = (f"{count * self._page_bytes / 1e6:,.1f} MB" for count in (pages, self._most_pages))
            raise MemoryError(
                f"prompts[{request.place}] with its new tokens needs a cache of {needed}, but the device has room for"
                f" {room}: shorten it, or lower max_new_tokens or num_beams"
            )

    def arena(self, requests: Sequence[Request], current: Arena | None) -> Arena:
        """For `requests`, and no smaller than the `current` one."""
        widths, levels = [request.width for request in requests], self.pace.batch_sizes
        rows = max(min(sum(widths), max(levels)), *widths)
        rows = least_of(levels, rows) if rows <= max(levels) else 1 << (rows - 1).bit_length()
        capacity = least_of(self._capacities(), max(request.most_cached for request in requests))
        if current is None:
            return self._arena(rows, capacity, max(widths))
        wanted = self._arena(max(rows, current.rows), max(capacity, current.capacity), max(widths))
        return wanted._replace(pages=max(wanted.pages, current.pages))

    def arenas(self) -> list[Arena]:
        """All that there are without beams."""
        return [self._arena(rows, capacity, 1) for rows in self.pace.batch_sizes for capacity in self._capacities()]

    def batch_sizes(self, arena: Arena) -> tuple[int, ...]:
        return self.pace.batch_sizes.get(arena.rows, (arena.rows,))

    def chunk_sizes(self, arena: Arena) -> tuple[int, ...]:
        least, *others = self.pace.chunk_sizes
        return least, *(size for size in others if size < 2 * arena.rows * arena.capacity)

    def cached_keys(self, arena: Arena) -> int:
        return max(arena.capacity, min(arena.rows * arena.capacity, self.pace.cached_keys))

    def _arena(self, rows: int, capacity: int, width: int) -> Arena:
        pages = max(min(pages_for(self.budget), rows * pages_for(capacity)), width * pages_for(capacity))
        return Arena(rows, capacity, min(pages, self._most_pages))

    def _capacities(self) -> Iterator[int]:
        limit, capacity = self._limits.max_length, _LEAST_CAPACITY
        growth = max(4, math.ceil((limit / capacity) ** (1 / (_CAPACITIES - 1))))
        while capacity < limit:
            yield capacity
            capacity *= growth
        yield limit


def least_of(sizes: Iterable[int], at_least: int) -> int:
    return min(size for size in sizes if size >= at_least)
