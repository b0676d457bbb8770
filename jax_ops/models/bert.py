"""BERT, RoBERTa, XLM-R and DistilBERT on packed tokens."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, overload

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from jax_ops._core import Implementation, chain
from jax_ops._core.arguments import as_index
from jax_ops.checkpoint.files import MODULES
from jax_ops.checkpoint.reading import Checkpoint, Source, as_dtype
from jax_ops.checkpoint.writing import save
from jax_ops.models import bert_checkpoint, stored_weights
from jax_ops.models.bert_checkpoint import Heads
from jax_ops.models.bert_config import BertConfig
from jax_ops.models.bert_layers import Classifier, Dense, Embeddings, Initializer, Layer, dropout, split_key
from jax_ops.models.padded import call_packed
from jax_ops.ops.ragged.batch import Ragged, take_rows


class _Blueprint(NamedTuple):
    """How `from_pretrained` asks the constructor for a model whose weights are still to be read."""

    config: BertConfig
    heads: Heads
    rngs: tuple[nnx.Rngs | None, ...]  # for the layers, the pooler and the head; None where they are read


class Bert(nnx.Module):
    """An encoder of the BERT family for packed sequences.

    Args:
        config: What a config.json of transformers holds. The defaults are those of bert-base.
        rngs: For the random weights. `from_pretrained` reads trained ones.
        dtype: The type to compute in, or its name.
        param_dtype: The type of the weights, by default `dtype`. Train float32 ones under a 16-bit `dtype`.
        labels: The names of the classes, or their number, for a model that is to `classify`.
    """

    def __init__(
        self,
        config: Mapping[str, Any] | _Blueprint,
        *,
        rngs: nnx.Rngs,
        dtype: Any = jnp.float32,
        param_dtype: Any = None,
        labels: Sequence[str] | int | None = None,
    ) -> None:
        if isinstance(config, _Blueprint):
            self.config, heads, part_rngs = config
        else:
            self.config, part_rngs = BertConfig.parse(config), (rngs,) * 3
            heads = Heads(pooler=self.config.family == "bert", labels=() if labels is None else _label_names(labels))
        self.dtype, self._heads = as_dtype(dtype), heads
        param_dtype = self.dtype if param_dtype is None else as_dtype(param_dtype)
        if param_dtype not in (self.dtype, jnp.float32):
            raise ValueError(f"param_dtype must be float32 or the same as dtype, got {param_dtype} and {self.dtype}")
        new, new_pooler, new_head = (
            Initializer(part, param_dtype, self.config.initializer_range) for part in part_rngs
        )
        size, count = self.config.hidden_size, len(heads.labels)
        self.embeddings = Embeddings(self.config, new)
        self.layers = nnx.List([Layer(self.config, new) for _ in range(self.config.num_layers)])
        self.pooler = Dense(size, size, new_pooler) if heads.pooler else None
        self.classifier = Classifier(self.config, count, new_head) if count and not heads.labels_tokens else None
        self.tagger = Dense(size, count, new_head) if heads.labels_tokens else None
        self.span_head = Dense(size, 2, new_head) if heads.spans else None

    @classmethod
    def from_pretrained(
        cls,
        source: Source | Checkpoint,
        *,
        revision: str | None = None,
        dtype: Any = jnp.float32,
        param_dtype: Any = None,
        labels: Sequence[str] | int | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> "Bert":
        """Reads a hub id or a folder, with the pooler and the head that it has.

        With `labels`, a new classifier takes the place of the head, for fine-tuning. Its weights are drawn from
        `rngs` (seed 0 by default), as are the pooler's where BERT's classifier needs one and none is stored.
        """
        checkpoint = Checkpoint.of(source, revision)
        stored = dict(checkpoint.config)
        if labels is not None:
            stored.pop("problem_type", None)  # it tells how to read the logits of the head that goes
        try:
            config = BertConfig.parse(stored)
        except ValueError as error:
            raise checkpoint.error(f"config.json: {error}") from None
        config = dataclasses.replace(config, companions=checkpoint.companions(MODULES))
        weights = checkpoint.weights([f"{config.family}."])
        bert_checkpoint.resolve_tying(checkpoint, config, weights)
        heads, unused = bert_checkpoint.find_heads(checkpoint, config, weights), bert_checkpoint.UNUSED
        rngs = nnx.Rngs(0) if rngs is None else rngs
        pooler_rngs = head_rngs = None
        if labels is not None:
            pooler_rngs, head_rngs = None if heads.pooler else rngs, rngs
            heads = Heads(pooler=heads.pooler or config.family == "bert", labels=_label_names(labels))
            unused += f"|{bert_checkpoint.CLASSIFIER}"
        blueprint = _Blueprint(config, heads, (None, pooler_rngs, head_rngs))
        model = cls(blueprint, rngs=rngs, dtype=dtype, param_dtype=param_dtype)
        bert_checkpoint.fill(model, config, weights)
        weights.finish(unused)
        return model

    def save_pretrained(self, folder: Source) -> None:
        """Writes a checkpoint that transformers loads, with the tokenizer of the one that was read.

        Its config has the sizes and the head that the weights have now. It replaces any model in `folder`, and a
        failure leaves the folder as it was.
        """
        heads = self._measured_heads()
        stored = self._measured_config().as_stored()
        if heads._replace(pooler=False) != self._heads._replace(pooler=False):
            for option in "id2label", "label2id", "num_labels", "problem_type":  # they told of the head that went
                stored.pop(option, None)
        config = BertConfig.parse(stored)
        outline = Bert(_Blueprint(config, heads, (None, None, None)), rngs=nnx.Rngs())
        save(folder, *bert_checkpoint.stored_form(self, outline, config, heads), self.config.companions)

    def _measured_config(self) -> BertConfig:
        """The config with the sizes that the weights have now: a user may have dropped layers or grown a table."""
        rows = lambda *path: stored_weights.size(self, path, 0)
        return dataclasses.replace(
            self.config,
            vocab_size=rows("embeddings", "tokens"),
            num_positions=rows("embeddings", "positions"),
            num_token_types=0 if self.config.family == "distilbert" else rows("embeddings", "types"),
            num_layers=len(self.layers),
            intermediate_size=rows("layers", 0, "up", "weight") if len(self.layers) else self.config.intermediate_size,
        )

    def _measured_heads(self) -> Heads:
        """The heads that the module has now. One of another size than the labels' gets the labels of a new head."""
        labels: tuple[str, ...] = ()
        if self.classifier is not None or self.tagger is not None:
            last_layer = ("classifier", "out") if self.tagger is None else ("tagger",)
            count = stored_weights.size(self, (*last_layer, "weight"), 0)
            labels = self.labels if count == len(self.labels) else _label_names(count)
        needs_pooler = self.classifier is not None and self.config.family == "bert"
        return Heads(
            pooler=self.pooler is not None or needs_pooler,
            labels=labels,
            labels_tokens=self.tagger is not None,
            spans=self.span_head is not None,
        )

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the classes, in the order of their logits."""
        return self._heads.labels

    @overload
    def __call__(self, input_ids: Ragged, **options: Any) -> Ragged: ...

    @overload
    def __call__(self, input_ids: Any, attention_mask: Any = None, **options: Any) -> Any: ...

    def __call__(  # type: ignore[misc]
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        token_type_ids: Any = None,
        dropout_key: jax.Array | None = None,
        implementation: Implementation = None,
    ) -> Any:
        """The last hidden state: `Ragged` `[T, E]` for `Ragged` ids, and `[B, S, E]` for padded ids `[B, S]`.

        Spare rows and padding (where `attention_mask` is 0) may hold anything, and give zeros. `token_type_ids`
        are laid out like the ids. Dropout is on when there is a `dropout_key`, at the rates of the config.
        """
        packed = isinstance(input_ids, Ragged)
        ids = as_index(input_ids.values if packed else input_ids)
        if isinstance(token_type_ids, Ragged):
            token_type_ids = token_type_ids.values
        types = jnp.zeros_like(ids) if token_type_ids is None else as_index(token_type_ids)
        for name, array in (("input_ids", ids), ("token_type_ids", types)):
            if array.dtype.kind != "i":
                raise TypeError(f"Bert: {name} must be integers, got {array.dtype}")
        if ids.ndim != (1 if packed else 2):
            raise ValueError(f"Bert: input_ids must be a Ragged of shape [T] or an array [B, S], got {ids.shape}")
        if types.shape != ids.shape:
            raise ValueError(f"Bert: token_type_ids must have the shape of input_ids, {ids.shape}, got {types.shape}")
        if (length := input_ids.max_len if packed else ids.shape[1]) > self.config.max_length:
            raise ValueError(f"Bert: sequences of {length} tokens are longer than the limit, {self.config.max_length}")
        if packed:
            if attention_mask is not None:
                raise ValueError("Bert: Ragged ids take no attention_mask, because their offsets give the lengths")
            ids = Ragged(ids, input_ids.offsets, length)
            return self._packed(ids, self._positions(ids, ids.position_ids), types, dropout_key, implementation)

        def run(model: Bert, key: Any, ids: Ragged, columns: jax.Array, types: jax.Array) -> Ragged:
            return model._packed(ids, model._positions(ids, columns), types, key, implementation)

        return call_packed(run, self, dropout_key, ids, attention_mask, types)

    def _positions(self, ids: Ragged, columns: jax.Array) -> jax.Array:
        """Each token's row of the position table, as in transformers.

        BERT goes by the column, so padding on the left takes up positions. RoBERTa counts the tokens other than the
        pad id, from that id on, and gives the pad id its own row even where the mask keeps it.
        """
        if self.config.family != "roberta":
            return columns
        pad_id = self.config.first_position - 1
        counts = (ids.values != pad_id).astype(jnp.int32)
        if any((sharding := jax.typeof(counts).sharding).spec):  # a sequence may lie across two shards
            counts = jax.sharding.reshard(counts, NamedSharding(sharding.mesh, PartitionSpec()))
        before = jnp.cumsum(counts) - counts
        sequence_starts = jnp.arange(len(counts)) - ids.position_ids
        return pad_id + counts * (before - before[sequence_starts] + 1)

    def _packed(self, ids: Ragged, positions: Any, types: Any, key: Any, implementation: Implementation) -> Ragged:
        real = _real_rows(ids)
        embedding_key, layers_key = split_key(key, 2)
        tokens, positions, types = (jnp.where(real, index, 0) for index in (ids.values, positions, types))
        x = self.embeddings(tokens, positions, types, implementation).astype(self.dtype)
        hidden = Ragged(dropout(x, self.config.hidden_dropout, embedding_key), ids.offsets, ids.max_len)
        return _clear_spare_rows(self._layers(hidden, layers_key, implementation))

    def _layers(self, hidden: Ragged, dropout_key: jax.Array | None, implementation: Implementation) -> Ragged:
        config = self.config
        if dropout_key is not None and (config.hidden_dropout or config.attention_dropout):
            for layer, key in zip(self.layers, split_key(dropout_key, len(self.layers)), strict=True):
                hidden = layer.with_dropout(hidden, key, implementation)
            return hidden

        def run(hidden: Ragged) -> jax.Array:
            for layer in self.layers:
                hidden = layer(hidden, implementation)
            return hidden.values

        return Ragged(chain(run)(hidden), hidden.offsets, hidden.max_len)

    def run_layers(
        self, hidden: Ragged, *, dropout_key: jax.Array | None = None, implementation: Implementation = None
    ) -> Ragged:
        """The layers alone, on hidden states `[T, E]`. The spare rows of the result may hold anything."""
        weights = jax.tree.leaves(self.layers)
        hidden = self._layers(_shield_gradients(hidden, weights), dropout_key, implementation)
        return _shield_gradients(hidden, weights)

    def pool(self, hidden: Ragged | jax.Array) -> jax.Array:
        """`[B, E]`: the pooler's tanh layer on the first token of each sequence."""
        return jnp.tanh(_require(self.pooler, "pooler")(_first_tokens(hidden)))

    def classify(self, hidden: Ragged | jax.Array, *, dropout_key: jax.Array | None = None) -> jax.Array:
        """float32 logits `[B, len(labels)]`, from the last hidden state."""
        head = _require(self.classifier, "sequence classifier; from_pretrained(..., labels=...) adds a new one")
        rate, (first_key, second_key) = self.config.classifier_dropout, split_key(dropout_key, 2)
        if self.config.family == "bert":
            features = self.pool(hidden)
        elif self.config.family == "distilbert":
            features = head.hidden(_first_tokens(hidden), "relu")
        else:
            features = jnp.tanh(head.hidden(dropout(_first_tokens(hidden), rate, first_key)))
        return head.out(dropout(features, rate, second_key).astype(jnp.float32))

    def token_logits(self, hidden: Ragged | jax.Array) -> Any:
        """float32 logits for each token: `[..., 2]` for an answer's start and end, or a tagger's `labels`."""
        head = _require(self.span_head or self.tagger, "head for question answering or token classification")
        if not isinstance(hidden, Ragged):
            return head(hidden.astype(jnp.float32))
        logits = head(_clear_spare_rows(hidden).values.astype(jnp.float32))
        return _clear_spare_rows(Ragged(logits, hidden.offsets, hidden.max_len))


def _label_names(labels: Sequence[str] | int) -> tuple[str, ...]:
    names = tuple(f"LABEL_{i}" for i in range(labels)) if isinstance(labels, int) else tuple(map(str, labels))
    if isinstance(labels, str) or not names or len(set(names)) < len(names):
        raise ValueError(f"labels must be a list of distinct names or their number, got {labels!r}")
    return names


def _require(module: Any, what: str) -> Any:
    if module is None:
        raise ValueError(f"Bert: this model has no {what}")
    return module


def _first_tokens(hidden: Ragged | jax.Array) -> jax.Array:
    if isinstance(hidden, Ragged):
        return take_rows(hidden.values, hidden.offsets[:-1], hidden.lengths > 0)
    return hidden[:, 0]


def _real_rows(x: Ragged) -> jax.Array:
    return jnp.arange(len(x.values)) < x.offsets[-1]


def _clear_spare_rows(x: Ragged) -> Ragged:
    return Ragged(jnp.where(_real_rows(x)[:, None], x.values, 0), x.offsets, x.max_len)


@jax.custom_jvp
def _shield_gradients(x: Ragged, weights: list[jax.Array]) -> Ragged:
    """Clears the spare rows only when `x` or `weights` are differentiated: a weight's gradient sums over every row."""
    return x


_shield_gradients.defjvp(lambda primals, tangents: jax.jvp(_clear_spare_rows, primals[:1], tangents[:1]))
