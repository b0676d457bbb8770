"""Embeddings that stand before a decoder's tokens. They travel as ids past the vocabulary."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jax_ops._core.arguments import Array
from jax_ops.models.spec import Config
from jax_ops.ops.ragged.batch import Ragged, locate_rows, take_rows


class SoftPrompt(NamedTuple):
    rows: jax.Array | None  # [N, E]
    ids: npt.NDArray[np.int32]  # [B, P]

    @classmethod
    def of(cls, model_name: str, config: Config, embeddings: jax.Array | None, batch: int) -> "SoftPrompt":
        if embeddings is None:
            return cls(None, np.zeros((batch, 0), np.int32))
        shape, size = np.shape(embeddings), config.hidden_size
        if len(shape) < 2 or shape[-1] != size or shape[:-2] not in ((), (batch,)):
            wanted = f"[P, E] or [B, P, E] with B = {batch}, E = {size}"
            raise ValueError(f"{model_name}: soft_prompt must have shape {wanted}, got {shape}")
        rows = jnp.reshape(jnp.asarray(embeddings), (-1, size))
        ids = config.vocab_size + np.arange(len(rows), dtype=np.int32).reshape(shape[:-1])
        return cls(rows, np.broadcast_to(ids, (batch, shape[-2])))

    @property
    def length(self) -> int:
        return int(self.ids.shape[1])

    def prepend(self, ids: Ragged) -> Ragged:
        if not self.ids.size:
            return ids
        rows = len(ids.values) + self.ids.size
        offsets = ids.offsets + self.length * jnp.arange(len(ids.offsets), dtype=jnp.int32)
        segments, positions = locate_rows(offsets, rows)
        own = take_rows(ids.values, jnp.arange(rows) - self.length * (segments + 1), True)
        added = jnp.asarray(self.ids).at[segments, positions].get(mode="clip")
        return Ragged(jnp.where(positions < self.length, added, own), offsets, ids.max_len + self.length)

    def prepend_padded(self, ids: jax.Array, real: Array) -> tuple[jax.Array, Array]:
        if self.rows is None:
            return ids, real
        return jnp.concatenate([self.ids, ids], axis=1), jnp.pad(real, [(0, 0), (self.length, 0)], constant_values=True)
