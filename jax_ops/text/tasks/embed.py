"""A vector for each text."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jax_ops.engine.feed import Bursts, answer_promptly, may_stall
from jax_ops.models.transformer import Transformer
from jax_ops.ops.ragged.batch import Ragged
from jax_ops.ops.ragged.pooling import nested_pool
from jax_ops.text.defaults import POOLINGS
from jax_ops.text.inputs import Texts, as_texts, check_text
from jax_ops.text.tasks.pipeline import Pipeline


@dataclasses.dataclass(frozen=True)
class Embedding:
    """The head: `[B, E]`."""

    pooling: str
    normalize: bool

    def __call__(self, model: Transformer, hidden: Ragged, seconds: jax.Array) -> jax.Array:
        pooled = nested_pool(hidden, self.pooling)
        if not self.normalize:
            return pooled
        return pooled / jnp.maximum(jnp.linalg.norm(pooled, axis=1, keepdims=True), 1e-12)


class Embedder:
    def __init__(self, pipeline: Pipeline, size: int) -> None:
        self._pipeline, self._size = pipeline, size

    def __call__(
        self, texts: Texts, prefix: str, max_length: int | None, pooling: str | None, normalize: bool | None
    ) -> NDArray[np.float32]:
        texts, lone = as_texts("texts", texts)
        blocks = self._run([texts], prefix, max_length, pooling, normalize)
        embeddings = self._join(blocks, expected=len(texts) if isinstance(texts, list) else 0)
        return embeddings[0] if lone else embeddings

    def stream(
        self,
        records: Texts,
        prefix: str = "",
        max_length: int | None = None,
        pooling: str | None = None,
        normalize: bool | None = None,
    ) -> Iterator[NDArray[np.float32]]:
        def run(bursts: Bursts[str]) -> Iterator[NDArray[np.float32]]:
            return itertools.chain.from_iterable(self._run(bursts, prefix, max_length, pooling, normalize))

        texts, _ = as_texts("texts", records)
        return answer_promptly(texts, run, on_thread=may_stall(records))

    def _run(
        self, texts: Bursts[str], prefix: str, max_length: int | None, pooling: str | None, normalize: bool | None
    ) -> Iterator[NDArray[np.float32]]:
        pipeline, defaults = self._pipeline, self._pipeline.defaults
        if not isinstance(prefix, str):
            raise TypeError(f"prefix must be a string, got {type(prefix).__name__}")
        if pooling not in (None, *POOLINGS):
            raise ValueError(f"pooling must be one of {', '.join(POOLINGS)}, got {pooling!r}")
        if normalize not in (None, False, True):
            raise ValueError(f"normalize must be True, False or None, got {normalize!r}")
        prefix = check_text("prefix", 0, prefix or defaults.prefix)
        if prefix and not defaults.pools_prefix:
            raise ValueError(f"{pipeline.name}: the pooling option include_prompt = false is not supported")
        head = Embedding(pooling or defaults.pooling, defaults.normalize if normalize is None else normalize)
        limit = pipeline.text_limit(max_length)
        return pipeline.runner.run(head, pipeline.rows.singles(texts, limit, prefix), limit)

    def _join(self, blocks: Iterable[NDArray[np.float32]], expected: int) -> NDArray[np.float32]:
        """Grows one array in place, so that the result is never held twice."""
        embeddings = np.empty((expected, self._size), np.float32)
        end = 0
        for block in blocks:
            start, end = end, end + len(block)
            if end > len(embeddings):
                embeddings.resize((end + end // 8, self._size), refcheck=False)
            embeddings[start:end] = block
        embeddings.resize((end, self._size), refcheck=False)
        return embeddings
