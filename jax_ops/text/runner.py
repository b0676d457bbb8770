"""Runs a model over a stream of sequences on its devices, while the host prepares the next batches."""

import abc
import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.typing import NDArray

from jax_ops._core import gpus
from jax_ops.engine.compiling import compile_all
from jax_ops.engine.feed import Bursts
from jax_ops.engine.memory import out_of_memory_advice
from jax_ops.engine.packing import Batch, Row, Shape, Shapes, pack, plan_shapes, split
from jax_ops.models.transformer import Transformer
from jax_ops.ops.ragged.batch import Ragged, locate_rows
from jax_ops.text.steps import Step

_BATCHES_IN_FLIGHT = 3
_MOST_PADDED_SCORES = 1 << 27  # of one layer's attention, on a GPU that runs the jnp references
# Products that our kernels leave to XLA go straight to cuBLAS: tuning Triton for them takes most of the compile time.
_COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False}

_Program = Callable[[list[jax.Array], jax.Array | NDArray[np.int32]], jax.Array]


class Encoded(NamedTuple):
    """What a head is given for one buffer."""

    model: Transformer
    steps: tuple[Step, ...]
    ids: jax.Array  # [T]
    hidden: Ragged
    seconds: jax.Array  # [B]: where the second part of each sequence starts


class Head(abc.ABC):
    """What a task computes after the layers: a few numbers a sequence or token, so that little is copied back.

    It is hashable, because it selects a compiled program.
    """

    reads_pairs: ClassVar[bool] = True  # a second part is a second text, with that token type
    per_token: ClassVar[bool] = False

    @abc.abstractmethod
    def __call__(self, encoded: Encoded) -> jax.Array:
        """float32 `[B, ...]`, or `[T, ...]` for a head `per_token`."""


class Runner:
    """Packs sequences, and runs the program for each head and shape.

    Args:
        steps: Go to the heads.
        device: None is all local ones.
        shares_programs: With the latest other runners that do, where they differ only in their weights' values.
    """

    def __init__(
        self,
        model: Transformer,
        second_type: int,
        budget: int | None,
        *,
        steps: tuple[Step, ...] = (),
        device: jax.Device | None = None,
        shares_programs: bool = False,
    ) -> None:
        self.devices, self._config = [device] if device else jax.local_devices(), model.config
        has_gpu_kernels = gpus.run_kernels(self.devices)
        self._pads = self.devices[0].platform != "cpu" and not has_gpu_kernels
        self.budget = budget or _default_budget(has_gpu_kernels, model.config.hidden_size)
        self._second_type = second_type if model.config.num_token_types > 1 else 0
        # Flattened once: walking the module on every call would cost more than a small batch takes.
        self._leaves, self._structure = jax.tree.flatten((model, steps))
        self._mesh = Mesh(self.devices, ("devices",)) if len(self.devices) > 1 else None
        self._placement = NamedSharding(self._mesh, P()) if self._mesh else device
        self._programs: dict[tuple[Head, Shape], _Program] = {}
        if shares_programs:
            arrays = tuple((leaf.shape, leaf.dtype) for leaf in self._leaves)
            self._programs = _shared_programs(self._structure, arrays, self._second_type, tuple(self.devices))

    @functools.cached_property
    def _weights(self) -> list[jax.Array]:
        """Placed at the first use, so that a model that only generates stays on one device."""
        weights: list[jax.Array] = jax.device_put(self._leaves, self._placement)
        return weights

    def run(self, head: Head, bursts: Bursts[Row], max_len: int) -> Iterator[NDArray[np.float32]]:
        """The head's results for the rows, in order, a block at a time; or for a head `per_token`, a row at a time.

        No row is longer than `max_len`.
        """
        for rows in bursts:
            yield from self._run_to_the_end(head, rows, max_len)

    def warm_up(self, head: Head, max_len: int) -> None:
        """Compiles every program that `run` may need with these arguments, and runs none."""
        shapes = self._shapes(max_len)
        wanted = [(head, shape) for shape in dict.fromkeys(shapes.usual + shapes.long)]
        keys = [key for key in wanted if not isinstance(self._programs.get(key), jax.stages.Compiled)]

        def lower(key: tuple[Head, Shape]) -> jax.stages.Lowered:
            buffers = np.zeros((len(self.devices), key[1].size), np.int32)
            program = self._programs.get(key) or self._program(*key)
            return program.lower(self._weights, self._place(buffers))  # type: ignore[attr-defined, no-any-return]

        with jax.set_mesh(self._mesh):
            self._programs.update(zip(keys, compile_all(map(lower, keys)), strict=True))

    def _shapes(self, max_len: int) -> Shapes:
        return plan_shapes(self.budget, max_len, _MOST_PADDED_SCORES // self._config.num_heads if self._pads else None)

    def _run_to_the_end(self, head: Head, rows: Iterable[Row], max_len: int) -> Iterator[NDArray[np.float32]]:
        shapes, fetch = self._shapes(max_len), _fetch_tokens if head.per_token else _fetch
        in_flight: collections.deque[tuple[jax.Array, Batch]] = collections.deque()
        advice = f"lower max_batch_tokens, which is {self.budget}"
        if max_len >= self.budget or shapes.long:
            advice += f", or max_length, which is {max_len}"
        with out_of_memory_advice(advice):
            for batch in pack(rows, shapes, len(self.devices)):
                shape, buffers, _ = batch
                if (top := buffers[:, : shape.tokens].max()) >= self._config.vocab_size:
                    raise ValueError(f"the tokenizer gives the id {top}, but vocab_size is {self._config.vocab_size}")
                key = (head, shape)
                program = self._programs.get(key) or self._programs.setdefault(key, self._program(*key))
                with jax.set_mesh(self._mesh):  # in place of any that the caller has set
                    results = program(self._weights, self._place(buffers))
                results.copy_to_host_async()
                in_flight.append((results, batch))
                if len(in_flight) > _BATCHES_IN_FLIGHT:
                    yield from fetch(*in_flight.popleft())
            while in_flight:
                yield from fetch(*in_flight.popleft())

    def _place(self, buffers: NDArray[np.int32]) -> jax.Array | NDArray[np.int32]:
        return jax.device_put(buffers, NamedSharding(self._mesh, P("devices"))) if self._mesh else buffers

    def _program(self, head: Head, shape: Shape) -> _Program:
        structure, second_type = self._structure, self._second_type  # not self, whose weights a cycle would keep alive

        def encode(weights: list[jax.Array], buffers: jax.Array) -> jax.Array:
            model, steps = jax.tree.unflatten(structure, weights)
            ids, offsets, seconds = split(buffers[0], shape)
            segments, positions = locate_rows(offsets, shape.tokens)
            types = jnp.where(positions >= seconds.at[segments].get(mode="clip"), second_type, 0)
            packed = Ragged(ids, offsets, shape.max_len)
            hidden = model(packed, token_type_ids=types) if second_type and head.reads_pairs else model(packed)
            return head(Encoded(model, steps, ids, hidden, seconds))[None]

        if self._mesh:
            encode = jax.shard_map(encode, mesh=self._mesh, in_specs=(P(), P("devices")), out_specs=P("devices"))
        return jax.jit(encode, compiler_options=_COMPILER_OPTIONS)


@functools.lru_cache(maxsize=4)
def _shared_programs(*kind_of_model: object) -> dict[tuple[Head, Shape], _Program]:
    """They hold no weights."""
    return {}


def _default_budget(has_gpu_kernels: bool, hidden_size: int) -> int:
    """A CPU wants activations that stay in its caches, and a GPU enough work to hide the host's."""
    if not has_gpu_kernels:  # a GPU without them pads, which takes far more memory
        return 2048
    return 4 * (8448 if hidden_size <= 512 else 3840)  # whole waves of our matrix products on an H100


def _fetch(results: jax.Array, batch: Batch) -> Iterable[NDArray[np.float32]]:
    results.block_until_ready()  # Ctrl-C can end this wait, but not NumPy's
    return [np.concatenate([block[:count] for block, count in zip(np.asarray(results), batch.counts, strict=True)])]


def _fetch_tokens(results: jax.Array, batch: Batch) -> Iterable[NDArray[np.float32]]:
    results.block_until_ready()
    for block, buffer, count in zip(np.asarray(results), batch.buffers, batch.counts, strict=True):
        _, offsets, _ = split(buffer, batch.shape)
        yield from (block[start:end] for start, end in itertools.pairwise(offsets[: count + 1].tolist()))
