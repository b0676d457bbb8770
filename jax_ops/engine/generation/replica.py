"""A model's weights on one device, or on its mesh, and the programs that run there."""

import contextlib
import functools
from collections.abc import Hashable, Iterator
from typing import Any

import jax

from jax_ops.engine.compiling import compile_all
from jax_ops.engine.generation import programs
from jax_ops.engine.generation.batches import fill_batch, fill_chunk
from jax_ops.engine.generation.programs import Batch, Decoded, Mode, Plan
from jax_ops.engine.generation.scheduler import Turn
from jax_ops.engine.generation.sizes import Arena, Sizes
from jax_ops.engine.protocol import Cache, Chunk, Limits


class Replica:
    """
    Args:
        device: Gets a copy of the weights when it is first used. With None, they stay where they are.
    """

    def __init__(
        self, limits: Limits, plan: Plan, weights: list[jax.Array], device: jax.Device | None, sizes: Sizes
    ) -> None:
        self.limits, self.sizes = limits, sizes
        self._plan, self._original_weights, self._device = plan, weights, device
        self._compiled: dict[Hashable, jax.stages.Compiled] = {}

    @functools.cached_property
    def weights(self) -> list[jax.Array]:
        if self._device is None and all(isinstance(weight, jax.Array) for weight in self._original_weights):
            return self._original_weights
        weights: list[jax.Array] = jax.device_put(self._original_weights, self._device)
        return weights

    def allocate(self, arena: Arena) -> tuple[list[Cache], jax.Array]:
        pool: tuple[list[Cache], jax.Array] = self._run(arena, programs.allocate, self._pool_sizes(arena))
        return pool

    def prefill(self, arena: Arena, caches: list[Cache], chunk: Chunk) -> tuple[list[Cache], jax.Array]:
        key = arena, len(chunk.ids)
        results: tuple[list[Cache], jax.Array] = self._run(key, programs.prefill, arena.capacity, caches, chunk)
        return results

    def decode(
        self, arena: Arena, mode: Mode, caches: list[Cache], batch: Batch, recent: jax.Array
    ) -> tuple[list[Cache], Decoded]:
        key = arena, len(batch.tokens), mode
        results: tuple[list[Cache], Decoded] = self._run(key, programs.decode, mode, caches, batch, recent)
        return results

    def warm_up(self) -> None:
        """Compiles every program of greedy search, and runs none."""
        keys: list[Hashable] = []

        def lower_all() -> Iterator[jax.stages.Lowered]:
            for arena in self.sizes.arenas():
                for key, lowered in self._lower(arena) if arena not in self._compiled else ():
                    keys.append(key)
                    yield lowered

        with self._at_home():
            compiled = compile_all(lower_all())
        self._compiled.update(zip(keys, compiled, strict=True))

    def _lower(self, arena: Arena) -> Iterator[tuple[Hashable, jax.stages.Lowered]]:
        plan, weights, sizes, mode = self._plan, self.weights, self.sizes, Mode(self.sizes.pace.steps)
        allocate = programs.allocate.lower(plan, self._pool_sizes(arena), weights)
        caches, recent = allocate.compile().out_info  # only a compiled program knows its shardings
        yield arena, allocate  # only now, or another thread would compile it at the same time
        for size in sizes.chunk_sizes(arena):
            chunk = fill_chunk([], size, sizes.cached_keys(arena), arena)
            yield (arena, size), programs.prefill.lower(plan, arena.capacity, weights, caches, chunk)
        for size in sizes.batch_sizes(arena):
            batch = fill_batch(Turn(mode.steps, 0), size, mode, arena)
            yield (arena, size, mode), programs.decode.lower(plan, mode, weights, caches, batch, recent)

    def _pool_sizes(self, arena: Arena) -> tuple[int, int, int]:
        return arena.pages, arena.rows, self.sizes.pace.steps

    def _run(self, key: Hashable, program: jax.stages.Wrapped, static: Hashable, *arguments: object) -> Any:
        run = self._compiled.get(key) or functools.partial(program, self._plan, static)
        with self._at_home():
            return run(self.weights, *arguments)

    @contextlib.contextmanager
    def _at_home(self) -> Iterator[None]:
        """A mesh or default device that the caller has set counts only for weights that the caller has placed."""
        if self._device is None and not self.limits.is_sharded:
            yield
        else:
            with jax.set_mesh(None), jax.default_device(self._device):
                yield
