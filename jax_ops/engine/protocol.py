"""All that generation knows of a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np

from jax_ops._core import Implementation

PromptIds = Sequence[int] | np.ndarray | jax.Array


class Cache(NamedTuple):
    """One layer's: packed `[T, G, D]` during a prefill, and `[B, S, G, D]` in the steps."""

    keys: jax.Array
    values: jax.Array


class Limits(NamedTuple):
    vocab_size: int
    max_length: int
    eos_ids: tuple[int, ...]
    start_ids: tuple[int, ...]  # what stands in for an empty prompt: one id, or none
    hidden_size: int
    num_layers: int
    cache_row: tuple[int, int]  # G and D
    dtype: np.dtype


class LanguageModel(Protocol):
    """A pytree of weights. `prefill` and `step` return hidden states `[T, E]`, and the caches with their tokens."""

    @property
    def limits(self) -> Limits: ...

    def narrowed(self) -> "LanguageModel":
        """With any master weights in the type that it computes in."""

    def prefill(
        self,
        ids: jax.Array,
        positions: jax.Array,
        caches: list[Cache],
        *,
        offsets: jax.Array,
        first: jax.Array,
        max_len: int,
        soft_rows: jax.Array | None,
        implementation: Implementation,
    ) -> tuple[jax.Array, list[Cache]]:
        """Reads the rows from `first` on of the sequences at `offsets`. Ids past the vocabulary are `soft_rows`."""

    def step(
        self, ids: jax.Array, lengths: jax.Array, caches: list[Cache], implementation: Implementation
    ) -> tuple[jax.Array, list[Cache]]:
        """Reads one more token a row, which `lengths` counts."""

    def logits(self, hidden: jax.Array, implementation: Implementation) -> jax.Array: ...
