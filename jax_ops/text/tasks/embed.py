"""A vector for each text."""

import dataclasses
import itertools
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray
from tqdm.auto import tqdm

from jax_ops.engine.feed import Bursts, answer_promptly, may_stall
from jax_ops.engine.requests import as_count, warn_caller
from jax_ops.models.transformer import Transformer
from jax_ops.ops.ragged.batch import Ragged
from jax_ops.ops.ragged.pooling import nested_pool
from jax_ops.text.defaults import POOLINGS
from jax_ops.text.head import Encoded, Head
from jax_ops.text.inputs import Texts, as_texts, check_text
from jax_ops.text.steps import Normalize
from jax_ops.text.tasks.pipeline import Pipeline

_Blocks = Iterator[NDArray[np.float32]]


class EmbedOptions(NamedTuple):
    """The keywords of `TextModel.embed`."""

    prefix: str = ""
    max_length: int | None = None
    pooling: str | None = None
    normalize: bool | None = None
    prompt: str | None = None
    prompt_name: str | None = None
    truncate_dim: int | None = None
    progress: bool = False


@dataclasses.dataclass(frozen=True)
class Embedding(Head):
    """`[B, E]`. With `skips_prompt`, the second part of a sequence is its text, and only that is pooled."""

    reads_pairs = False

    pooling: str
    normalize: bool
    skips_prompt: bool = False

    def lone_tokens(self, model: Transformer, ids: Ragged) -> jax.Array | int | None:
        if self.skips_prompt or self.pooling not in ("cls", "last"):
            return None
        return 0 if self.pooling == "cls" else ids.lengths - 1

    def __call__(self, encoded: Encoded) -> jax.Array:
        vectors = self._pool_texts(encoded) if self.skips_prompt else nested_pool(encoded.hidden, self.pooling)
        for step in encoded.steps:
            vectors = step(vectors)
        return Normalize()(vectors) if self.normalize else vectors

    def _pool_texts(self, encoded: Encoded) -> jax.Array:
        """Each prompt and each text counts as a sequence, so no row moves."""
        hidden = encoded.hidden
        starts = hidden.offsets[:-1] + jnp.minimum(encoded.seconds, hidden.lengths)
        offsets = jnp.append(jnp.stack([hidden.offsets[:-1], starts], axis=1), hidden.offsets[-1])
        pooled = nested_pool(Ragged(hidden.values, offsets, hidden.max_len), self.pooling)
        if self.pooling == "cls":  # of a sequence that is all prompt, it is the first token
            return jnp.where((starts < hidden.offsets[1:])[:, None], pooled[1::2], pooled[::2])
        return pooled[1::2]


class Embedder:
    def __init__(self, pipeline: Pipeline, special_ids: Container[int | None]) -> None:
        self._pipeline, self._defaults, self._special_ids = pipeline, pipeline.defaults, special_ids
        self._rows = pipeline.chat_rows or pipeline.rows
        self._skips_prompt = not self._defaults.pools_prefix and not pipeline.chat_rows

    def __call__(self, texts: Texts, options: EmbedOptions) -> NDArray[np.float32]:
        texts, lone = as_texts("texts", texts)
        expected, size = len(texts) if isinstance(texts, list) else 0, self._size(options.truncate_dim)
        embeddings = _join(self._run([texts], options, size, expected), expected, size)
        return embeddings[0] if lone else embeddings

    def stream(self, records: Texts, **keywords: Any) -> Iterator[NDArray[np.float32]]:
        texts, _ = as_texts("texts", records)
        options, expected = EmbedOptions(**keywords), len(texts) if isinstance(texts, list) else 0

        def run(bursts: Bursts[str]) -> Iterator[NDArray[np.float32]]:
            return itertools.chain.from_iterable(self._run(bursts, options, self._size(options.truncate_dim), expected))

        return answer_promptly(texts, run, on_thread=may_stall(records))

    def warm_up(self) -> None:
        self._pipeline.runner.warm_up(self._head(None, None), self._pipeline.text_limit(None))

    def facts(self) -> dict[str, str | int | bool | list[str]]:
        defaults, size = self._defaults, self._size(None)
        return {
            "embedding_size": size,
            "pooling": defaults.pooling,
            "normalize": defaults.normalize and size == defaults.embedding_size,
            "prompts": [name for name, prompt in defaults.prompts.items() if prompt],
        }

    def _run(self, texts: Bursts[str], options: EmbedOptions, size: int, expected: int) -> _Blocks:
        head, prompt = self._head(options.pooling, options.normalize), self._prompt(options)
        limit = self._pipeline.text_limit(options.max_length)
        rows = self._rows.singles(texts, limit, prompt)
        if self._skips_prompt:
            skipped = self._prompt_tokens(prompt, limit)
            rows = (((ids, skipped) for ids, _ in burst) for burst in rows)
        blocks = self._pipeline.runner.run(head, rows, limit)
        if size < self._defaults.embedding_size:  # on the host, so that no size needs a program of its own
            blocks = (_cut(block, size, bool(options.normalize)) for block in blocks)
        return _with_a_bar(blocks, expected) if options.progress else blocks

    def _head(self, pooling: str | None, normalize: bool | None) -> Embedding:
        if pooling not in (None, *POOLINGS):
            raise ValueError(f"pooling must be one of {', '.join(POOLINGS)}, got {pooling!r}")
        if normalize not in (None, False, True):
            raise ValueError(f"normalize must be True, False or None, got {normalize!r}")
        normalize = self._defaults.normalize if normalize is None else normalize
        return Embedding(pooling or self._defaults.pooling, normalize, self._skips_prompt)

    def _size(self, truncate_dim: int | None) -> int:
        if truncate_dim is None:
            return self._defaults.truncate_dim
        return min(as_count("truncate_dim", truncate_dim), self._defaults.embedding_size)

    def _prompt(self, options: EmbedOptions) -> str:
        prefix, prompt, name = options.prefix, options.prompt, options.prompt_name
        if not isinstance(prefix, str):
            raise TypeError(f"prefix must be a string, got {type(prefix).__name__}")
        if prefix and prompt is not None:
            raise ValueError("prefix is another name for prompt: give only one of them")
        if name is not None and (not isinstance(name, str) or name not in self._defaults.prompts):
            raise ValueError(f"prompt_name must be one of {', '.join(self._defaults.prompts)}, got {name!r:.60}")
        if not prefix and prompt is None:
            return self._defaults.prefix if name is None else self._defaults.prompts[name]
        given = "prefix" if prefix else "prompt"
        if name is not None:
            warn_caller(f"prompt_name does not count beside a {given}")
        if not isinstance(text := prefix or prompt, str):
            raise TypeError(f"prompt must be a string, got {type(prompt).__name__}")
        return check_text(given, 0, text)

    def _prompt_tokens(self, prompt: str, limit: int) -> int:
        """As sentence-transformers counts them: those of the prompt as a text, without a special one at its end."""
        ids = self._pipeline.rows.single(prompt, limit) if prompt else ()
        return len(ids) - (ids[-1] in self._special_ids) if ids else 0


def _cut(vectors: NDArray[np.float32], size: int, normalize: bool) -> NDArray[np.float32]:
    vectors = np.ascontiguousarray(vectors[:, :size])
    if normalize:
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return vectors


def _with_a_bar(blocks: _Blocks, expected: int) -> _Blocks:
    with tqdm(total=expected or None, unit=" texts") as bar:
        for block in blocks:
            bar.update(len(block))
            yield block


def _join(blocks: Iterable[NDArray[np.float32]], expected: int, size: int) -> NDArray[np.float32]:
    """Grows one array in place, so that the result is never held twice."""
    embeddings = np.empty((expected, size), np.float32)
    end = 0
    for block in blocks:
        start, end = end, end + len(block)
        if end > len(embeddings):
            embeddings.resize((end + end // 8, size), refcheck=False)
        embeddings[start:end] = block
    embeddings.resize((end, size), refcheck=False)
    return embeddings
