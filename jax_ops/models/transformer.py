"""What encoders and decoders share: the blocks, the heads, and checkpoints."""

import abc
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import ClassVar, Literal, NoReturn, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jax_ops._core import Implementation
from jax_ops._core.arguments import Array, as_index
from jax_ops.checkpoint.files import CONFIG
from jax_ops.checkpoint.reading import Checkpoint, Source, as_dtype
from jax_ops.checkpoint.writing import save, save_adapter
from jax_ops.models.adapter_loading import AdapterReader
from jax_ops.models.adapter_saving import stored_adapter
from jax_ops.models.attention import Positions, Sequences
from jax_ops.models.block import Block
from jax_ops.models.family import Family, Json
from jax_ops.models.fusion import Fusion, Part
from jax_ops.models.heads import Classifier, HeadName, Heads, Labels, Transform, pool_tokens
from jax_ops.models.loading import Blueprint, Reader
from jax_ops.models.lora import merge_adapters
from jax_ops.models.padded import Padded
from jax_ops.models.parts import Initializer, Linear, Norm
from jax_ops.models.placing import copy_to_mesh
from jax_ops.models.quantizing import check_format, is_quantized, quantize_blocks
from jax_ops.models.saving import stored_form
from jax_ops.models.sharded_block import mesh_of
from jax_ops.models.sharding import check_divisible, check_mesh
from jax_ops.models.stack import run_blocks, run_blocks_for_one_token
from jax_ops.ops.ragged.batch import Ragged, clear_spare_rows

Hidden = TypeVar("Hidden", Ragged, jax.Array)  # packed `[T, E]`, or padded `[B, S, E]`
_Head = TypeVar("_Head")

_NO_QUANTISED_GRADIENTS = (
    "a quantised model has no gradients: train the model that it was made from, then quantize again"
)
_NO_SHARDED_GRADIENTS = "a sharded model has no gradients: to train it, read it without a mesh"


class Transformer(nnx.Module):
    """A model for packed sequences. A part that it does not have is None."""

    model_type: ClassVar[str]  # of a config that names none
    _families: ClassVar[dict[str, Family]] = {}
    _generates: ClassVar[bool]
    deterministic: ClassVar[None] = None  # Flax sets only what a module has

    def __init_subclass__(cls, *, families: tuple[Family, ...] = (), **options: bool) -> None:
        super().__init_subclass__(**options)
        if families:
            cls.model_type = families[0].model_type
            cls._families = {
                name: each for each in families for name in (each.model_type, each.former_model_type) if name
            }

    def __init__(
        self,
        config: Json | Blueprint,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike = jnp.float32,
        param_dtype: DTypeLike | None = None,
        labels: Labels | None = None,
        head: HeadName | None = None,
    ) -> None:
        """Makes a model with random weights.

        Args:
            config: What a config.json of transformers holds, with the same defaults.
            rngs: For the random weights. `from_pretrained` reads trained ones.
            dtype: The type to compute in, or its name.
            param_dtype: The type of the weights, by default `dtype`. Train float32 ones under a 16-bit `dtype`.
            labels: The names of the classes, or their number, for a model that is to `classify`.
            head: "tokens" makes those the labels of each token. "answers" is a head for an answer's start and end,
                and "masked" one for the `logits` of masked tokens.
        """
        blueprint = config if isinstance(config, Blueprint) else self._blueprint(config, labels, head)
        self.config, self._heads = parsed, heads = blueprint.config, blueprint.heads
        self.dtype = as_dtype(dtype)
        weight_dtype = self.dtype if param_dtype is None else as_dtype(param_dtype)

        def new(part: str) -> Initializer:
            return Initializer(rngs if part in blueprint.new_parts else None, weight_dtype, parsed.initializer_range)

        size, count, body = parsed.hidden_size, len(heads.labels), new("body")
        self._add_embeddings(body)
        self.layers = nnx.List([Block(spec, body) for spec in parsed.layers])
        self.final_norm = None if parsed.block.norm_place == "after" else Norm(size, parsed.block.norm, body)

        self.pooler = Linear(size, size, new("pooler")) if heads.pooler else None
        self.transform = Transform(parsed, new("transform")) if heads.have_transform(parsed.heads) else None
        self.classifier = Classifier(parsed, count, new("head")) if count and not heads.labels_tokens else None
        self.tagger = Linear(size, count, new("head"), bias=parsed.heads.tagger_bias) if heads.labels_tokens else None
        self.span_head = Linear(size, 2, new("head")) if heads.spans else None
        self.output = body.normal(parsed.vocab_size, parsed.table_width) if heads.logits and not parsed.tied else None
        self.output_bias = body.full(0, parsed.vocab_size) if heads.logits and parsed.heads.output_bias else None

    @classmethod
    def from_pretrained(
        cls,
        source: Source | Checkpoint,
        *,
        revision: str | None = None,
        dtype: DTypeLike = jnp.float32,
        param_dtype: DTypeLike | None = None,
        labels: Labels | None = None,
        head: HeadName | None = None,
        rngs: nnx.Rngs | None = None,
        mesh: Mesh | None = None,
    ) -> Self:
        """Reads a checkpoint of this class's families. The arguments are those of `models.from_pretrained`."""
        if mesh is not None:
            check_mesh(mesh)
        checkpoint = Checkpoint.of(source, revision)
        model = cls._read(checkpoint, dtype, param_dtype, labels, head, rngs, mesh=mesh, on_host=mesh is not None)
        if mesh is None:
            return model
        return copy_to_mesh(model, as_dtype(dtype if param_dtype is None else param_dtype), mesh, quantize=False)

    def save_pretrained(self, folder: Source) -> None:
        """Writes a checkpoint that transformers loads, with the tokenizer of the one that was read.

        Its config has the sizes and the head that the weights have now. Adapters are merged into the weights.

        Args:
            folder: Any model in it is replaced, and a failure leaves it as it was.
        """
        self._require_plain("be saved")
        config, tensors = stored_form(merge_adapters(self), self._family(self.config.model_type))
        save(folder, config, tensors, self.config.companions)

    def save_adapter(self, folder: Source) -> None:
        """Writes the adapters as PEFT reads them, with any head for sequences, tokens or answers.

        For all else, the files refer to the checkpoint that was read.

        Args:
            folder: Any adapter in it is replaced, and a failure leaves it as it was.
        """
        self._require_plain("be saved")
        config, tensors, metadata = stored_adapter(self, self._family(self.config.model_type))
        save_adapter(folder, config, tensors, metadata, self.config.origin.adapter_companions)

    def quantize(self, format: Literal["float8"]) -> Self:
        """A module for inference, whose layers keep their weights in float8, in half the memory.

        It needs no calibration, and clips nothing. Adapters are merged first. docs/quantization.md has the details.

        Args:
            format: "float8", which is E4M3.

        Returns:
            A new module, which shares its embeddings and heads with this one. It refuses gradients and saving.
        """
        check_format(format)
        if mesh_of(self.layers) is not None:
            advice = 'jax_ops.load(checkpoint, mesh=..., quantize="float8") does both'
            raise ValueError(f"{type(self).__name__}: a sharded model cannot be quantised, but {advice}")
        model = nnx.clone(merge_adapters(self))
        if not is_quantized(model.layers):
            model.layers = nnx.List(list(quantize_blocks(model.layers, self.dtype)))  # type: ignore[arg-type]
        return model

    def __setattr__(self, name: str, value: object) -> None:
        if name == "deterministic":  # as `train` and `eval` set it, those of a module around this one too
            self.set_view(deterministic=bool(value))
        else:
            super().__setattr__(name, value)

    def set_view(self, deterministic: bool | None = None) -> None:
        """For `nnx.view`. It only warns, because the model keeps no mode."""
        if deterministic is not None:
            message = "train(), eval() and `deterministic` change nothing: a call has dropout if it has a dropout_key"
            warnings.warn(f"{type(self).__name__}: {message}", stacklevel=2)

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the classes, in the order of their logits."""
        return self._heads.labels

    def run_layers(
        self, hidden: Ragged, *, dropout_key: jax.Array | None = None, implementation: Implementation = None
    ) -> Ragged:
        """The layers alone, without the embeddings and any final norm.

        Args:
            hidden: `[T, E]`.
            dropout_key: Turns dropout on, at the rates of the config.

        Returns:
            `[T, E]`, whose spare rows may hold anything.
        """
        weights = jax.tree.leaves(self.layers)
        shielded = _shield_gradients(hidden, weights)
        hidden = self._layers(self.layers, shielded, hidden.position_ids, dropout_key, implementation)
        return _shield_gradients(hidden, weights)

    def pool(self, hidden: Ragged | jax.Array) -> jax.Array:
        """`tanh(pooler(first token))`.

        Args:
            hidden: The last hidden state.

        Returns:
            `[B, E]`.
        """
        return jnp.tanh(self._require(self.pooler, "pooler")(pool_tokens(hidden, "cls")))

    def classify(self, hidden: Ragged | jax.Array, *, dropout_key: jax.Array | None = None) -> jax.Array:
        """The score of each label for each sequence.

        Args:
            hidden: The last hidden state, with zeros in any padding, as a call returns it.
            dropout_key: Turns the head's dropout on.

        Returns:
            float32 logits `[B, len(labels)]`.
        """
        head = self._require(self.classifier, "sequence classifier; from_pretrained(..., labels=...) adds a new one")
        pooling = self.config.heads.pooling
        pooled = self.pool(hidden) if pooling == "pooler" else pool_tokens(hidden, pooling)
        features = self._transformed(pooled)
        return head(features) if dropout_key is None else head(features, dropout_key=dropout_key)

    def token_logits(self, hidden: Hidden) -> Hidden:
        """The scores of each token: as an answer's start and end, or for a tagger's `labels`.

        Args:
            hidden: The last hidden state.

        Returns:
            `hidden` with float32 logits in place of its axis `E`: 2, or `len(labels)`.
        """
        head = self._require(self.span_head or self.tagger, "head for question answering or token classification")
        return _for_each_token(lambda x: head(self._transformed(x).astype(jnp.float32)), hidden)

    def logits(self, hidden: Hidden, *, implementation: Implementation = None) -> Hidden:
        """The score of each id: to come next after a decoder's token, or to stand behind an encoder's mask.

        Args:
            hidden: The last hidden state.

        Returns:
            `hidden` with the vocabulary in place of its axis `E`.
        """
        self._require_logits()
        return _for_each_token(lambda x: self._vocabulary_logits(None, self._transformed(x), implementation), hidden)

    @abc.abstractmethod
    def _add_embeddings(self, new: Initializer) -> None: ...

    @abc.abstractmethod
    def _embedded(self, ids: Ragged, types: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The input of the layers, without dropout, and each token's position."""

    @abc.abstractmethod
    def _token_table(self) -> jax.Array: ...

    @abc.abstractmethod
    def _outline(self, blueprint: Blueprint) -> "Transformer":
        """A model of this kind that has shapes for weights, whatever a subclass's constructor does."""

    @classmethod
    def _family(cls, model_type: object) -> Family:
        if not isinstance(model_type, str) or model_type not in cls._families:
            raise ValueError(f"the model type is {model_type!r}, not {' or '.join(map(repr, cls._families))}")
        return cls._families[model_type]

    @classmethod
    def _read(
        cls,
        checkpoint: Checkpoint,
        dtype: DTypeLike,
        param_dtype: DTypeLike | None = None,
        labels: Labels | None = None,
        head: HeadName | None = None,
        rngs: nnx.Rngs | None = None,
        *,
        mesh: Mesh | None,
        on_host: bool,
    ) -> Self:
        """If the model does not suit `mesh`, that is refused before its weights are read."""
        try:
            family = cls._family(checkpoint.model_type)
        except ValueError as error:
            raise checkpoint.error(f"{CONFIG}: {error}") from None
        kind = Reader if checkpoint.adapter is None else AdapterReader
        reader = kind(checkpoint, family, labels, head, generates=cls._generates)
        rngs = nnx.Rngs(0) if rngs is None else rngs
        model = cls(reader.blueprint(), rngs=rngs, dtype=dtype, param_dtype=param_dtype)
        if mesh is not None:
            model._require_shardable(mesh)
        reader.fill(model, on_host=on_host)
        return model

    @classmethod
    def _blueprint(cls, config: Json, labels: Labels | None, head: HeadName | None) -> Blueprint:
        parsed = cls._family(config.get("model_type", cls.model_type)).parse(config)
        usual = Heads(pooler=parsed.heads.pooling == "pooler", logits=cls._generates)
        heads = Heads.requested(parsed.heads, labels, head) or usual
        return Blueprint(parsed, heads, parsed.origin.new_parts)

    def _checked_ids(self, input_ids: Ragged | Padded, has_mask: bool) -> Array:
        name, packed = type(self).__name__, isinstance(input_ids, Ragged)
        ids = as_index(input_ids.values if isinstance(input_ids, Ragged) else input_ids)
        if ids.dtype.kind != "i":
            raise TypeError(f"{name}: input_ids must be integers, got {ids.dtype}")
        if ids.ndim != (1 if packed else 2):
            raise ValueError(f"{name}: input_ids must be a Ragged of shape [T] or an array [B, S], got {ids.shape}")
        if packed and has_mask:
            raise ValueError(f"{name}: Ragged ids take no attention_mask, because their offsets give the lengths")
        return ids

    def _check_length(self, length: int) -> None:
        if length > (limit := self.config.max_length):
            raise ValueError(f"{type(self).__name__}: sequences of {length} tokens are longer than the limit, {limit}")

    def _relative_bias(self) -> jax.Array | None:
        return None

    def _sequences(self, tokens: Ragged, positions: jax.Array) -> Sequences:
        return Sequences(Positions.of(self.config, positions, self._relative_bias()), tokens.offsets, tokens.max_len)

    def _layers(
        self,
        layers: Sequence[Block],
        hidden: Ragged,
        positions: jax.Array,
        dropout_key: jax.Array | None,
        implementation: Implementation,
    ) -> Ragged:
        x, attention = hidden.values, self._sequences(hidden, positions)
        if dropout_key is not None:
            self._require_plain("take a dropout_key")
        if mesh_of(layers) is not None:
            x, layers = _refuse_gradients(_NO_SHARDED_GRADIENTS, (x, layers))
        elif is_quantized(self.layers):
            x, layers = _refuse_gradients(_NO_QUANTISED_GRADIENTS, (x, layers))
        x, _ = run_blocks(layers, x, attention, dropout_key=dropout_key, implementation=implementation)
        return Ragged(x, hidden.offsets, hidden.max_len)

    def _last_hidden_of(self, ids: Ragged, types: jax.Array, rows: jax.Array) -> jax.Array:
        """The `rows[B]` of a call's result, one from each sequence, for less work. The ids are not checked."""
        x, positions = self._embedded(ids, types)
        x = run_blocks_for_one_token(self.layers, x, self._sequences(ids, positions), rows)
        return Fusion().norm(self.final_norm, x)

    def _last_hidden(
        self,
        layers: Sequence[Block],
        embedded: Ragged,
        positions: jax.Array,
        dropout_key: jax.Array | None,
        implementation: Implementation,
    ) -> Ragged:
        x = self._layers(layers, embedded, positions, dropout_key, implementation).values
        x = Fusion(implementation).norm(self.final_norm, x)
        return clear_spare_rows(Ragged(x, embedded.offsets, embedded.max_len))

    def _transformed(self, x: jax.Array) -> jax.Array:
        return x if self.transform is None else self.transform(x)

    def _vocabulary_logits(self, norm: Part | None, x: jax.Array, implementation: Implementation) -> jax.Array:
        matrix = self._token_table() if self.output is None else self.output[...]
        bias = None if self.output_bias is None else self.output_bias[...].astype(x.dtype)
        logits = Fusion(implementation).norm_product(norm, x, matrix.astype(x.dtype), bias)
        cap = self.config.heads.logit_softcap
        return logits if cap is None else (cap * jnp.tanh(logits.astype(jnp.float32) / cap)).astype(x.dtype)

    def _require_shardable(self, mesh: Mesh) -> None:
        if not self._generates:
            advice = "an encoder needs no mesh, since jax_ops.load spreads its texts over all local devices"
            raise ValueError(f"{type(self).__name__}: only a decoder can be sharded; {advice}")
        check_divisible(self.config, mesh)

    def _require_plain(self, action: str) -> None:
        if mesh_of(self.layers) is not None:
            raise ValueError(f"{type(self).__name__}: a sharded model cannot {action}: read it without a mesh for that")
        if is_quantized(self.layers):
            advice = "use the one that it was made from, and quantize after that"
            raise ValueError(f"{type(self).__name__}: a quantised model cannot {action}: {advice}")

    def _require_logits(self) -> None:
        if not self._heads.logits:
            advice = "" if self._generates else '; from_pretrained(..., head="masked") reads it'
            raise ValueError(f"{type(self).__name__}: this model has no head for the logits of its vocabulary{advice}")

    def _require(self, head: _Head | None, what: str) -> _Head:
        if head is None:
            raise ValueError(f"{type(self).__name__}: this model has no {what}")
        return head


def _for_each_token(head: Callable[[jax.Array], jax.Array], hidden: Hidden) -> Hidden:
    """Spare rows are cleared on both sides, so that they reach neither a result nor a gradient."""
    if isinstance(hidden, Ragged):
        values = head(clear_spare_rows(hidden).values)
        return clear_spare_rows(Ragged(values, hidden.offsets, hidden.max_len))  # type: ignore[return-value]
    return head(hidden)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _refuse_gradients(message: str, inputs: tuple[jax.Array, nnx.List[Block]]) -> tuple[jax.Array, nnx.List[Block]]:
    return inputs


@_refuse_gradients.defjvp
def _(message: str, primals: object, tangents: object) -> NoReturn:
    raise ValueError(message)


@jax.custom_jvp
def _shield_gradients(x: Ragged, weights: list[jax.Array]) -> Ragged:
    """Clears the spare rows only when `x` or `weights` are differentiated: a weight's gradient sums over every row."""
    return x


_shield_gradients.defjvp(lambda primals, tangents: jax.jvp(clear_spare_rows, primals[:1], tangents[:1]))
