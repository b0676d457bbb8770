"""GPT-2, Llama and BLOOM on packed tokens."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_ops._core import Implementation, values
from jax_ops._core.arguments import as_index
from jax_ops.checkpoint.files import GENERATION_CONFIG
from jax_ops.checkpoint.reading import Checkpoint, Source, as_dtype
from jax_ops.checkpoint.writing import save
from jax_ops.models import decoder_checkpoint
from jax_ops.models.bert_layers import Initializer
from jax_ops.models.decoder_config import DecoderConfig
from jax_ops.models.decoder_layers import Network, rotation, slopes
from jax_ops.models.generation import Generator, Settings
from jax_ops.models.padded import call_packed
from jax_ops.ops.attention import varlen_attention_qkv
from jax_ops.ops.attention.decode import rotate
from jax_ops.ops.ragged.batch import Ragged, locate_rows, take_rows


class _Blueprint(NamedTuple):
    """How `from_pretrained` asks the constructor for a model whose weights are still to be read."""

    config: DecoderConfig


class Decoder(Network):
    """A causal language model for packed sequences.

    Args:
        config: What a config.json of transformers holds, with the same defaults.
        rngs: For the random weights. `from_pretrained` reads trained ones.
        dtype: The type to compute in, or its name.
        param_dtype: The type of the weights, by default `dtype`. Train float32 ones under a 16-bit `dtype`.
    """

    model_type: ClassVar[str]

    def __init__(
        self,
        config: Mapping[str, Any] | _Blueprint,
        *,
        rngs: nnx.Rngs,
        dtype: Any = jnp.float32,
        param_dtype: Any = None,
    ) -> None:
        parsed = config.config if isinstance(config, _Blueprint) else DecoderConfig.parse(config, self.model_type)
        dtype = as_dtype(dtype)
        param_dtype = dtype if param_dtype is None else as_dtype(param_dtype)
        new = Initializer(None if isinstance(config, _Blueprint) else rngs, param_dtype, parsed.initializer_range)
        super().__init__(parsed, dtype, new)

    @classmethod
    def from_pretrained(
        cls,
        source: Source | Checkpoint,
        *,
        revision: str | None = None,
        dtype: Any = jnp.float32,
        param_dtype: Any = None,
    ) -> Self:
        """Reads a hub id or a folder."""
        checkpoint = Checkpoint.of(source, revision)
        generation = checkpoint.json(GENERATION_CONFIG)
        try:
            config = DecoderConfig.parse(checkpoint.config, cls.model_type, generation)
        except ValueError as error:
            raise checkpoint.error(f"config.json: {error}") from None
        weights = checkpoint.weights([decoder_checkpoint.LAYOUTS[cls.model_type].prefix])
        tied = decoder_checkpoint.resolve_tying(config, weights)
        config = dataclasses.replace(config, tied=tied, companions=checkpoint.companions(GENERATION_CONFIG))
        model = cls(_Blueprint(config), rngs=nnx.Rngs(), dtype=dtype, param_dtype=param_dtype)
        decoder_checkpoint.fill(model, config, weights)
        weights.finish(decoder_checkpoint.UNUSED)
        return model

    def save_pretrained(self, folder: Source) -> None:
        """Writes a checkpoint that transformers loads, with the tokenizer of the one that was read.

        Its config has the sizes that the weights have now. It replaces any model in `folder`, and a failure leaves
        the folder as it was.
        """
        save(folder, *decoder_checkpoint.stored_form(self), self.config.companions)

    def __call__(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        soft_prompt: jax.Array | None = None,
        implementation: Implementation = None,
    ) -> Any:
        """The last hidden state: `Ragged` `[T, E]` for `Ragged` ids, and `[B, S, E]` for padded ids `[B, S]`.

        Spare rows and padding (where `attention_mask` is 0) may hold anything, take up no position, and give zeros.
        `soft_prompt`, `[P, E]` or `[B, P, E]`, holds embeddings to put before each sequence; the result then has `P`
        more rows at the start of each.
        """
        name, packed, vocab_size = type(self).__name__, isinstance(input_ids, Ragged), self.config.vocab_size
        ids = as_index(input_ids.values if packed else input_ids)
        if ids.dtype.kind != "i":
            raise TypeError(f"{name}: input_ids must be integers, got {ids.dtype}")
        if ids.ndim != (1 if packed else 2):
            raise ValueError(f"{name}: input_ids must be a Ragged of shape [T] or an array [B, S], got {ids.shape}")
        if packed:
            if attention_mask is not None:
                raise ValueError(f"{name}: Ragged ids take no attention_mask, because their offsets give the lengths")
            real = jnp.arange(len(ids)) < input_ids.offsets[-1]
        else:
            real = np.ones(ids.shape, bool) if attention_mask is None else as_index(attention_mask) != 0
            if real.shape != ids.shape:
                raise ValueError(f"{name}: attention_mask must be shaped like input_ids, {ids.shape}, got {real.shape}")
        soft_rows, soft_ids = self._number_soft_prompt(soft_prompt, len(input_ids.offsets) - 1 if packed else len(ids))
        if (length := soft_ids.shape[1] + (input_ids.max_len if packed else ids.shape[1])) > self.config.max_length:
            raise ValueError(
                f"{name}: sequences of {length} tokens are longer than the limit, {self.config.max_length}"
            )
        ids = jnp.where(real, ids, 0)
        values.report(name, values.ids_outside("input_ids", ids, "the vocabulary", vocab_size))
        ids = jnp.where(ids < vocab_size, ids, -1)  # so that a bad id cannot pass for a soft one

        def run(weights: tuple[Decoder, Any], key: None, ids: Ragged, columns: Any = None) -> Ragged:
            return weights[0]._packed(ids, weights[1], implementation)

        if packed:
            return run((self, soft_rows), None, _prepend(soft_ids, Ragged(ids, input_ids.offsets, input_ids.max_len)))
        if soft_rows is not None:
            ids, real = (
                jnp.concatenate([soft_ids, ids], axis=1),
                jnp.pad(real, [(0, 0), (soft_ids.shape[1], 0)], constant_values=True),
            )
        return call_packed(run, (self, soft_rows), None, ids, real)

    def logits(self, hidden: Ragged | jax.Array, *, implementation: Implementation = None) -> Any:
        """The score of each token to come next, from the last hidden state: its axis `E` becomes the vocabulary."""
        if isinstance(hidden, Ragged):
            real = jnp.arange(len(hidden.values))[:, None] < hidden.offsets[-1]
            logits = self.logits(jnp.where(real, hidden.values, 0), implementation=implementation)
            return Ragged(logits, hidden.offsets, hidden.max_len)
        return self._logits(hidden, implementation, normed=True)

    def generate(
        self,
        prompts: Sequence[Any],
        max_new_tokens: int = 64,
        num_beams: int = 1,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        *,
        soft_prompt: jax.Array | None = None,
        eos_ids: Sequence[int] | None = None,
        max_batch_tokens: int | None = None,
        implementation: Implementation = None,
    ) -> list[list[int]]:
        """The new ids for each list of ids in `prompts`, with a final EOS if there was one. Call it outside `jit`.

        The options are those of `jax_ops.load(...).generate`. `soft_prompt` is as in a call of the model, and
        `eos_ids` are by default the checkpoint's: `()` never stops early.
        """
        settings = Settings(max_new_tokens, num_beams, temperature, top_k, top_p, seed, eos_ids)
        generator = Generator(self, max_batch_tokens, implementation)
        soft_rows, soft_ids = self._number_soft_prompt(soft_prompt, len(prompts))
        checked = [generator.check(i, ids, soft_ids[i]) for i, ids in enumerate(prompts)]
        return [new_ids for _, new_ids in generator.run([checked], settings, soft_rows=soft_rows)]

    def _number_soft_prompt(self, soft_prompt: Any, batch: int) -> tuple[jax.Array | None, np.ndarray]:
        """Its rows, and `[B, P]` ids past the vocabulary that stand for them."""
        if soft_prompt is None:
            return None, np.zeros((batch, 0), np.int32)
        shape, size = np.shape(soft_prompt), self.config.hidden_size
        if len(shape) < 2 or shape[-1] != size or shape[:-2] not in ((), (batch,)):
            wanted = f"[P, E] or [B, P, E] with B = {batch}, E = {size}"
            raise ValueError(f"{type(self).__name__}: soft_prompt must have shape {wanted}, got {shape}")
        rows = jnp.reshape(jnp.asarray(soft_prompt), (-1, size))
        ids = self.config.vocab_size + np.arange(len(rows), dtype=np.int32).reshape(shape[:-1])
        return rows, np.broadcast_to(ids, (batch, shape[-2]))

    def _packed(self, ids: Ragged, soft_rows: jax.Array | None, implementation: Implementation) -> Ragged:
        config, positions = self.config, ids.position_ids
        turn, real = rotation(config, positions), jnp.arange(len(ids.values)) < ids.offsets[-1]

        def attend(qkv: jax.Array, cache: None) -> tuple[jax.Array, None]:
            context = varlen_attention_qkv(
                rotate(qkv, turn, config.num_kv_heads),
                ids.offsets,
                max_seq_len=ids.max_len,
                num_kv_heads=config.num_kv_heads,
                causal=True,
                alibi_slopes=slopes(config),
                implementation=implementation,
            )
            return context, None

        x = self._embed(jnp.where(real, ids.values, 0), positions, soft_rows)
        x, _ = self._layers(x, attend, [None] * len(self.layers), implementation)
        return Ragged(jnp.where(real[:, None], self.final_norm(x), 0), ids.offsets, ids.max_len)


def _prepend(firsts: np.ndarray, ids: Ragged) -> Ragged:
    """Puts `firsts[b]` before sequence `b`."""
    if not firsts.size:
        return ids
    (batch, count), rows = firsts.shape, len(ids.values) + firsts.size
    offsets = ids.offsets + count * jnp.arange(batch + 1, dtype=jnp.int32)
    segments, positions = locate_rows(offsets, rows)
    own = take_rows(ids.values, jnp.arange(rows) - count * (segments + 1), True)
    added = jnp.asarray(firsts).at[segments, positions].get(mode="clip")
    return Ragged(jnp.where(positions < count, added, own), offsets, ids.max_len + count)


class Gpt2(Decoder):
    """GPT-2: learned positions, layer norms and GELU. `Decoder` has the arguments and methods."""

    model_type = "gpt2"


class Llama(Decoder):
    """Llama: RoPE, RMS norms, SwiGLU and grouped heads. `Decoder` has the arguments and methods."""

    model_type = "llama"


class Bloom(Decoder):
    """BLOOM: ALiBi, and a norm on the embeddings. `Decoder` has the arguments and methods."""

    model_type = "bloom"


DECODERS: dict[str, type[Decoder]] = {family.model_type: family for family in (Gpt2, Llama, Bloom)}
