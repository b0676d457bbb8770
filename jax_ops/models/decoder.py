"""Models that predict the next token, and so can generate."""

from collections.abc import Sequence
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_ops._core import Implementation, values
from jax_ops._core.arguments import Array, as_index
from jax_ops.engine.generation import Generator, Settings
from jax_ops.engine.protocol import PromptIds
from jax_ops.models.cached_decoder import CachedDecoder
from jax_ops.models.fusion import Fusion
from jax_ops.models.loading import Blueprint
from jax_ops.models.padded import Padded, call_packed
from jax_ops.models.parts import Initializer, Norm, dropout, split_key
from jax_ops.models.soft_prompt import SoftPrompt
from jax_ops.models.transformer import Transformer
from jax_ops.models.widening_block import for_predicting
from jax_ops.ops.ragged.batch import Ragged, look_up, real_rows, take_rows


class Decoder(Transformer):
    _generates = True

    def _add_embeddings(self, new: Initializer) -> None:
        config, size = self.config, self.config.hidden_size
        self.tokens = new.normal(config.vocab_size, size)
        self.positions = new.normal(config.max_length, size) if config.learns_positions else None
        self.embedding_norm = Norm(size, config.block.norm, new) if config.norms_embeddings else None

    @property
    def eos_ids(self) -> tuple[int, ...]:
        """The checkpoint's ids that end a generation."""
        return self.config.eos_ids

    @overload
    def __call__(
        self,
        input_ids: Ragged,
        *,
        soft_prompt: jax.Array | None = None,
        dropout_key: jax.Array | None = None,
        implementation: Implementation = None,
    ) -> Ragged: ...
    @overload
    def __call__(
        self,
        input_ids: Padded,
        attention_mask: Padded | None = None,
        *,
        soft_prompt: jax.Array | None = None,
        dropout_key: jax.Array | None = None,
        implementation: Implementation = None,
    ) -> jax.Array: ...
    def __call__(
        self,
        input_ids: Ragged | Padded,
        attention_mask: Padded | None = None,
        *,
        soft_prompt: jax.Array | None = None,
        dropout_key: jax.Array | None = None,
        implementation: Implementation = None,
    ) -> Ragged | jax.Array:
        """The last hidden state. Spare rows and padding may hold anything, take up no position, and give zeros.

        Args:
            input_ids: `Ragged` `[T]`, or padded `[B, S]`.
            attention_mask: For padded ids: `[B, S]`, with 0 in the padding.
            soft_prompt: `[P, E]` or `[B, P, E]`, embeddings to put before each sequence. The result then has `P` more
                rows at the start of each.
            dropout_key: Turns dropout on, at the rates of the config.

        Returns:
            `Ragged` `[T, E]` for `Ragged` ids, and `[B, S, E]` for padded ones.
        """
        name, ids = type(self).__name__, self._checked_ids(input_ids, attention_mask is not None)

        def run(weights: tuple[Decoder, jax.Array | None], key: jax.Array | None, ids: Ragged, *_: jax.Array) -> Ragged:
            model, soft_rows = weights
            return model._packed(ids, soft_rows, key, implementation)

        if isinstance(input_ids, Ragged):
            soft = SoftPrompt.of(name, self.config, soft_prompt, len(input_ids.offsets) - 1)
            self._check_length(soft.length + input_ids.max_len)
            ids = self._known_ids(ids, real_rows(input_ids.offsets, len(ids)))
            return run((self, soft.rows), dropout_key, soft.prepend(Ragged(ids, input_ids.offsets, input_ids.max_len)))

        real = np.ones(ids.shape, bool) if attention_mask is None else as_index(attention_mask) != 0
        if real.shape != ids.shape:
            raise ValueError(f"{name}: attention_mask must be shaped like input_ids, {ids.shape}, got {real.shape}")
        soft = SoftPrompt.of(name, self.config, soft_prompt, len(ids))
        self._check_length(soft.length + ids.shape[1])
        return call_packed(run, (self, soft.rows), dropout_key, *soft.prepend_padded(self._known_ids(ids, real), real))

    def generate(
        self,
        prompts: Sequence[PromptIds],
        max_new_tokens: int = 64,
        num_beams: int = 1,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = 0,
        *,
        repetition_penalty: float | None = None,
        min_p: float | None = None,
        soft_prompt: jax.Array | None = None,
        eos_ids: Sequence[int] | None = None,
        max_batch_tokens: int | None = None,
        implementation: Implementation = None,
    ) -> list[list[int]]:
        """Continues lists of ids. Call it outside `jit`. The other options are those of `jax_ops.load(...).generate`.

        Args:
            prompts: A list of ids for each.
            soft_prompt: As in a call of the model.
            eos_ids: By default the checkpoint's. `()` never stops early.

        Returns:
            The new ids of each prompt, with a final EOS if there was one.
        """
        settings = Settings(
            max_new_tokens, num_beams, temperature, top_k, top_p, seed, eos_ids, min_p, repetition_penalty
        )
        soft = SoftPrompt.of(type(self).__name__, self.config, soft_prompt, len(prompts))
        generator = Generator(CachedDecoder.of(self, soft.rows), max_batch_tokens, implementation)
        checked = [generator.check(i, ids, settings, soft.ids[i]) for i, ids in enumerate(prompts)]
        return [continuation.ids for _, continuation in generator.run([checked], settings)]

    def _known_ids(self, ids: Array, real: Array) -> jax.Array:
        """With 0 in the padding, and -1 for an id past the vocabulary, so that it cannot pass for a soft one."""
        ids, vocab_size = jnp.where(real, ids, 0), self.config.vocab_size
        values.report(type(self).__name__, values.ids_outside("input_ids", ids, "the vocabulary", vocab_size))
        return jnp.where(ids < vocab_size, ids, -1)

    def _packed(
        self, ids: Ragged, soft_rows: jax.Array | None, key: jax.Array | None, implementation: Implementation
    ) -> Ragged:
        positions, tokens = ids.position_ids, jnp.where(real_rows(ids.offsets, len(ids.values)), ids.values, 0)
        embedding_key, layers_key = split_key(key, 2)
        x = self._embed(tokens, positions, soft_rows, implementation)
        x = dropout(x, self.config.embedding_dropout, embedding_key)
        layers = for_predicting(self.layers) if self._heads.logits else self.layers
        return self._last_hidden(layers, Ragged(x, ids.offsets, ids.max_len), positions, layers_key, implementation)

    def _features(self, ids: Ragged) -> Ragged:
        """A call's result where no token is predicted from it, so that float8 rounds the activations too."""
        x = self._embed(ids.values, ids.position_ids, None, None)
        return self._last_hidden(self.layers, Ragged(x, ids.offsets, ids.max_len), ids.position_ids, None, None)

    def _embedded(self, ids: Ragged, types: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self._embed(ids.values, ids.position_ids, None, None), ids.position_ids

    def _embed(
        self, ids: jax.Array, positions: jax.Array, soft_rows: jax.Array | None, implementation: Implementation
    ) -> jax.Array:
        """Ids from `vocab_size` on read `soft_rows`. Other ids outside the vocabulary give NaN."""
        x = self.config.embedding_scale * look_up(self.tokens[...], ids)
        if soft_rows is not None:
            soft_ids = ids - self.config.vocab_size
            x = jnp.where(soft_ids[:, None] >= 0, take_rows(soft_rows, soft_ids, True), x)
        if self.positions is not None:
            x += jnp.take(self.positions[...], positions, axis=0, mode="clip")
        return Fusion(implementation).norm(self.embedding_norm, x.astype(self.dtype))

    def _token_table(self) -> jax.Array:
        return self.tokens[...]

    def _outline(self, blueprint: Blueprint) -> "Decoder":
        return Decoder(blueprint, rngs=nnx.Rngs())
