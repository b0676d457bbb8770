"""Runs an encoder over a stream of sequences on all local devices, while the host prepares the next batches."""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ops._core.extension import PLATFORMS
from jax_ops.models import Bert
from jax_ops.ops.packed import Ragged, locate_rows
from jax_ops.text.heads import Head
from jax_ops.text.memory import out_of_memory_advice
from jax_ops.text.packing import Row, Shape, pack, split

_BATCHES_IN_FLIGHT = 3
# Products that our kernels leave to XLA go straight to cuBLAS: tuning Triton for them takes most of the compile time.
_COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False}


class Runner:
    def __init__(self, model: Bert, second_type: int, budget: int | None) -> None:
        self.devices, self._config = jax.local_devices(), model.config
        self.budget = budget or _default_budget(self.devices[0].platform, model.config.hidden_size)
        self._second_type = second_type if model.config.num_token_types > 1 else 0
        # Flattened once: walking the module on every call would cost more than a small batch takes.
        self._weights, self._structure = jax.tree.flatten(model)
        self._mesh = Mesh(self.devices, ("devices",)) if self.devices[1:] else None
        if self._mesh:
            self._weights = jax.device_put(self._weights, NamedSharding(self._mesh, P()))
        self._programs: dict[tuple[Head, Shape, int], Callable[..., jax.Array]] = {}

    def run(self, head: Head, rows: Iterable[Row], max_len: int) -> Iterator[np.ndarray]:
        """The head's results for the rows, in order, a block at a time. No row is longer than `max_len`."""
        budget = max(self.budget, max_len)
        in_flight: collections.deque[tuple[jax.Array, list[int]]] = collections.deque()
        setting = "max_batch_tokens" if budget > max_len else "max_length"
        with out_of_memory_advice(f"lower {setting}, which is {budget}"):
            for shape, buffers, counts in pack(rows, budget, len(self.devices)):
                if (top := buffers[:, : shape.tokens].max()) >= self._config.vocab_size:
                    raise ValueError(f"the tokenizer gives the id {top}, but vocab_size is {self._config.vocab_size}")
                key = (head, shape, min(max_len, shape.tokens))
                program = self._programs.get(key) or self._programs.setdefault(key, self._program(*key))
                with jax.set_mesh(self._mesh):  # in place of any that the caller has set
                    results = program(self._weights, self._place(buffers))
                results.copy_to_host_async()
                in_flight.append((results, counts))
                if len(in_flight) > _BATCHES_IN_FLIGHT:
                    yield _fetch(*in_flight.popleft())
            while in_flight:
                yield _fetch(*in_flight.popleft())

    def _place(self, buffers: np.ndarray) -> Any:
        return jax.device_put(buffers, NamedSharding(self._mesh, P("devices"))) if self._mesh else buffers

    def _program(self, head: Head, shape: Shape, max_len: int) -> Callable[..., jax.Array]:
        structure, second_type = self._structure, self._second_type  # not self, whose weights a cycle would keep alive

        def encode(weights: list[jax.Array], buffers: jax.Array) -> jax.Array:
            model = jax.tree.unflatten(structure, weights)
            ids, offsets, seconds = split(buffers[0], shape)
            segments, positions = locate_rows(offsets, shape.tokens)
            types = jnp.where(positions >= seconds.at[segments].get(mode="clip"), second_type, 0)
            hidden = model(Ragged(ids, offsets, max_len), token_type_ids=types if second_type else None)
            return head(model, hidden, seconds)[None]

        if self._mesh:
            encode = jax.shard_map(encode, mesh=self._mesh, in_specs=(P(), P("devices")), out_specs=P("devices"))
        return jax.jit(encode, compiler_options=_COMPILER_OPTIONS)


def _default_budget(platform: str, hidden_size: int) -> int:
    """A CPU wants activations that stay in its caches, and a GPU enough work to hide the host's."""
    if platform != "gpu" or "cuda" not in PLATFORMS:  # without our kernels, attention pads and needs far more memory
        return 2048
    return 4 * (8448 if hidden_size <= 512 else 3840)  # whole waves of our matrix products on an H100


def _fetch(results: jax.Array, counts: list[int]) -> np.ndarray:
    return np.concatenate([block[:count] for block, count in zip(np.asarray(results), counts, strict=True)])
