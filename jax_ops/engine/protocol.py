"""All that generation knows of a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np

from jax_ops._core import Implementation

PromptIds = Sequence[int] | np.ndarray | jax.Array


class Cache(NamedTuple):
    """One layer's pages, `[N, P, G, D]`. Token `t` of page `n` lies in *slot* `n * P + t`."""

    keys: jax.Array
    values: jax.Array


class Chunk(NamedTuple):
    """Packed pieces of prompts. Each sees the tokens before it, which the cache holds."""

    ids: jax.Array  # [T]
    positions: jax.Array  # [T]
    slots: jax.Array  # [T]: where each token's keys and values go; -1 in spare rows
    offsets: jax.Array
    key_slots: jax.Array  # packed: all that each piece sees, its own tokens last
    key_offsets: jax.Array


class Limits(NamedTuple):
    vocab_size: int
    max_length: int
    eos_ids: tuple[int, ...]
    start_ids: tuple[int, ...]  # what stands in for an empty prompt: one id, or none
    token_bytes: int  # of all the caches, on one device
    is_sharded: bool


class LanguageModel(Protocol):
    """A pytree of weights."""

    @property
    def limits(self) -> Limits: ...

    def flattened(self) -> tuple[list[jax.Array], jax.tree_util.PyTreeDef]:
        """With any master weights in the type that it computes in."""

    def for_many_steps(self) -> "LanguageModel":
        """With the work on its weights done that each step would repeat. XLA does not move it out of a loop."""

    def empty_caches(self, pages: int, page_size: int) -> list[Cache]: ...

    def prefill(self, chunk: Chunk, caches: list[Cache], max_len: int, implementation: Implementation) -> list[Cache]:
        """The caches with the chunk's tokens. No piece sees more than `max_len`."""

    def step(
        self,
        ids: jax.Array,
        page_table: jax.Array,
        lengths: jax.Array,
        caches: list[Cache],
        implementation: Implementation,
    ) -> tuple[jax.Array, list[Cache]]:
        """Reads one more token a row, which `lengths` counts, and gives the logits of the next."""
