"""Runs an encoder over a stream of sequences on all local devices, while the host prepares the next batches."""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.typing import NDArray

from jax_ops._core import gpus
from jax_ops.engine.feed import Bursts
from jax_ops.engine.memory import out_of_memory_advice
from jax_ops.engine.packing import Row, Shape, pack, plan_shapes, split
from jax_ops.models.transformer import Transformer
from jax_ops.ops.ragged.batch import Ragged, locate_rows

_BATCHES_IN_FLIGHT = 3
_MOST_PADDED_SCORES = 1 << 27  # of one layer's attention, on a GPU that runs the jnp references
# Products that our kernels leave to XLA go straight to cuBLAS: tuning Triton for them takes most of the compile time.
_COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False}

_Program = Callable[[list[jax.Array], jax.Array | NDArray[np.int32]], jax.Array]


class Head(Protocol):
    """What a task computes after the encoder: a few numbers a sequence, so that little is copied back.

    It is hashable, because it selects a compiled program.
    """

    def __call__(self, model: Transformer, hidden: Ragged, seconds: jax.Array) -> jax.Array:
        """float32 `[B, ...]`. `seconds[B]` tells where the second text of each sequence starts."""


class Runner:
    def __init__(self, model: Transformer, second_type: int, budget: int | None) -> None:
        self.devices, self._config = jax.local_devices(), model.config
        self._arguments = model, second_type, budget
        has_gpu_kernels = gpus.run_kernels(self.devices)
        self._pads = self.devices[0].platform != "cpu" and not has_gpu_kernels
        self.budget = budget or _default_budget(has_gpu_kernels, model.config.hidden_size)
        self._second_type = second_type if model.config.num_token_types > 1 else 0
        # Flattened once: walking the module on every call would cost more than a small batch takes.
        self._weights, self._structure = jax.tree.flatten(model)
        self._mesh = Mesh(self.devices, ("devices",)) if len(self.devices) > 1 else None
        if self._mesh:
            self._weights = jax.device_put(self._weights, NamedSharding(self._mesh, P()))
        self._programs: dict[tuple[Head, Shape], _Program] = {}

    def __reduce__(self) -> tuple[type, tuple[Transformer, int, int | None]]:
        """A copy finds its own devices, and compiles its own programs."""
        return Runner, self._arguments

    def run(self, head: Head, bursts: Bursts[Row], max_len: int) -> Iterator[NDArray[np.float32]]:
        """The head's results for the rows, in order, a block at a time. No row is longer than `max_len`."""
        for rows in bursts:
            yield from self._run_to_the_end(head, rows, max_len)

    def _run_to_the_end(self, head: Head, rows: Iterable[Row], max_len: int) -> Iterator[NDArray[np.float32]]:
        most_scores = _MOST_PADDED_SCORES // self._config.num_heads if self._pads else None
        shapes = plan_shapes(self.budget, max_len, most_scores)
        in_flight: collections.deque[tuple[jax.Array, list[int]]] = collections.deque()
        advice = f"lower max_batch_tokens, which is {self.budget}"
        if max_len >= self.budget or shapes.long:
            advice += f", or max_length, which is {max_len}"
        with out_of_memory_advice(advice):
            for shape, buffers, counts in pack(rows, shapes, len(self.devices)):
                if (top := buffers[:, : shape.tokens].max()) >= self._config.vocab_size:
                    raise ValueError(f"the tokenizer gives the id {top}, but vocab_size is {self._config.vocab_size}")
                key = (head, shape)
                program = self._programs.get(key) or self._programs.setdefault(key, self._program(*key))
                with jax.set_mesh(self._mesh):  # in place of any that the caller has set
                    results = program(self._weights, self._place(buffers))
                results.copy_to_host_async()
                in_flight.append((results, counts))
                if len(in_flight) > _BATCHES_IN_FLIGHT:
                    yield _fetch(*in_flight.popleft())
            while in_flight:
                yield _fetch(*in_flight.popleft())

    def _place(self, buffers: NDArray[np.int32]) -> jax.Array | NDArray[np.int32]:
        return jax.device_put(buffers, NamedSharding(self._mesh, P("devices"))) if self._mesh else buffers

    def _program(self, head: Head, shape: Shape) -> _Program:
        structure, second_type = self._structure, self._second_type  # not self, whose weights a cycle would keep alive

        def encode(weights: list[jax.Array], buffers: jax.Array) -> jax.Array:
            model = jax.tree.unflatten(structure, weights)
            ids, offsets, seconds = split(buffers[0], shape)
            segments, positions = locate_rows(offsets, shape.tokens)
            types = jnp.where(positions >= seconds.at[segments].get(mode="clip"), second_type, 0)
            packed = Ragged(ids, offsets, shape.max_len)
            hidden = model(packed, token_type_ids=types) if second_type else model(packed)
            return head(model, hidden, seconds)[None]

        if self._mesh:
            encode = jax.shard_map(encode, mesh=self._mesh, in_specs=(P(), P("devices")), out_specs=P("devices"))
        return jax.jit(encode, compiler_options=_COMPILER_OPTIONS)


def _default_budget(has_gpu_kernels: bool, hidden_size: int) -> int:
    """A CPU wants activations that stay in its caches, and a GPU enough work to hide the host's."""
    if not has_gpu_kernels:  # a GPU without them pads, which takes far more memory
        return 2048
    return 4 * (8448 if hidden_size <= 512 else 3840)  # whole waves of our matrix products on an H100


def _fetch(results: jax.Array, counts: list[int]) -> NDArray[np.float32]:
    results.block_until_ready()  # Ctrl-C can end this wait, but not NumPy's
    return np.concatenate([block[:count] for block, count in zip(np.asarray(results), counts, strict=True)])
