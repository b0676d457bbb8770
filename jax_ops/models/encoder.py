"""Models whose tokens see both ways, and whose embeddings are summed and normed."""

from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from jax_ops._core import Implementation
from jax_ops._core.arguments import as_index
from jax_ops.models.fusion import Fusion, is_own_norm
from jax_ops.models.loading import Blueprint
from jax_ops.models.padded import Padded, call_packed
from jax_ops.models.parts import Initializer, Linear, Norm, dropout, split_key
from jax_ops.models.spec import Config
from jax_ops.models.transformer import Transformer
from jax_ops.ops.embedding import bert_embedding
from jax_ops.ops.ragged.batch import Ragged, look_up, real_rows


class Embeddings(nnx.Module):
    """The norm of a token's row plus those of its position and its type, where there are such tables."""

    def __init__(self, config: Config, new: Initializer) -> None:
        size = config.table_width
        self.tokens = new.normal(config.vocab_size, size)
        self.positions = (
            new.normal(config.first_position + config.max_length, size) if config.learns_positions else None
        )
        self.types = new.normal(config.num_token_types, size) if config.num_token_types else None
        self.norm = Norm(size, config.block.norm, new)

    def __call__(
        self, ids: jax.Array, positions: jax.Array, types: jax.Array, implementation: Implementation
    ) -> jax.Array:
        tokens = self.tokens[...]
        # The kernel always adds three rows, so a table that is missing is one row of zeros.
        absent = jnp.zeros((1, tokens.shape[1]), tokens.dtype), jnp.zeros_like(ids)
        position_table, positions = absent if self.positions is None else (self.positions[...], positions)
        type_table, types = absent if self.types is None else (self.types[...], types)
        if not is_own_norm(self.norm):
            lookups = (tokens, ids), (position_table, positions), (type_table, types)
            rows = [look_up(table, index) for table, index in lookups]
            return Fusion().norm(self.norm, rows[0] + rows[1] + rows[2])
        weight, bias = self.norm.wide_operands(tokens.dtype)
        bias = jnp.zeros_like(weight) if bias is None else bias
        operands = tokens, position_table, type_table, weight, bias, ids, positions, types
        return bert_embedding(*operands, self.norm.spec.epsilon, implementation=implementation)


class Encoder(Transformer):
    _generates = False

    def _add_embeddings(self, new: Initializer) -> None:
        config = self.config
        if new.dtype not in (self.dtype, jnp.float32):
            raise ValueError(f"param_dtype must be float32 or the same as dtype, got {new.dtype} and {self.dtype}")
        self.embeddings = Embeddings(config, new)
        self.projection = Linear(config.table_width, config.hidden_size, new) if config.embedding_size else None
        buckets = config.relative_buckets
        self.bucket_bias = new.normal(max(buckets) + 1, config.num_heads) if buckets else None

    @overload
    def __call__(
        self,
        input_ids: Ragged,
        *,
        token_type_ids: Ragged | jax.Array | None = None,
        dropout_key: jax.Array | None = None,
        implementation: Implementation = None,
    ) -> Ragged: ...
    @overload
    def __call__(
        self,
        input_ids: Padded,
        attention_mask: Padded | None = None,
        *,
        token_type_ids: Padded | None = None,
        dropout_key: jax.Array | None = None,
        implementation: Implementation = None,
    ) -> jax.Array: ...
    def __call__(
        self,
        input_ids: Ragged | Padded,
        attention_mask: Padded | None = None,
        *,
        token_type_ids: Ragged | Padded | None = None,
        dropout_key: jax.Array | None = None,
        implementation: Implementation = None,
    ) -> Ragged | jax.Array:
        """The last hidden state. Spare rows and padding may hold anything, and give zeros.

        Args:
            input_ids: `Ragged` `[T]`, or padded `[B, S]`.
            attention_mask: For padded ids: `[B, S]`, with 0 in the padding.
            token_type_ids: Laid out like the ids.
            dropout_key: Turns dropout on, at the rates of the config.

        Returns:
            `Ragged` `[T, E]` for `Ragged` ids, and `[B, S, E]` for padded ones.
        """
        name, ids = type(self).__name__, self._checked_ids(input_ids, attention_mask is not None)
        if isinstance(token_type_ids, Ragged):
            token_type_ids = token_type_ids.values
        types = jnp.zeros_like(ids) if token_type_ids is None else as_index(token_type_ids)
        if types.dtype.kind != "i":
            raise TypeError(f"{name}: token_type_ids must be integers, got {types.dtype}")
        if types.shape != ids.shape:
            raise ValueError(f"{name}: token_type_ids must have the shape of input_ids, {ids.shape}, got {types.shape}")

        def run(model: Encoder, key: jax.Array | None, ids: Ragged, columns: jax.Array, types: jax.Array) -> Ragged:
            return model._packed(ids, columns, types, key, implementation)

        if isinstance(input_ids, Ragged):
            self._check_length(input_ids.max_len)
            packed = Ragged(jnp.asarray(ids), input_ids.offsets, input_ids.max_len)
            return run(self, dropout_key, packed, packed.position_ids, jnp.asarray(types))
        self._check_length(ids.shape[1])
        return call_packed(run, self, dropout_key, ids, attention_mask, types)

    def _packed(
        self, ids: Ragged, columns: jax.Array, types: jax.Array, key: jax.Array | None, implementation: Implementation
    ) -> Ragged:
        embedding_key, layers_key = split_key(key, 2)
        x, positions = self._embed(ids, columns, types, embedding_key, implementation)
        return self._last_hidden(
            self.layers, Ragged(x, ids.offsets, ids.max_len), positions, layers_key, implementation
        )

    def _embedded(self, ids: Ragged, types: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self._embed(ids, ids.position_ids, types, None, None)

    def _embed(
        self, ids: Ragged, columns: jax.Array, types: jax.Array, key: jax.Array | None, implementation: Implementation
    ) -> tuple[jax.Array, jax.Array]:
        real = real_rows(ids.offsets, len(ids.values))
        tokens, positions, types = (jnp.where(real, x, 0) for x in (ids.values, self._positions(ids, columns), types))
        x = self.embeddings(tokens, positions, types, implementation).astype(self.dtype)
        x = dropout(x, self.config.embedding_dropout, key)
        return x if self.projection is None else Fusion(implementation).linear(self.projection, x), positions

    def _positions(self, ids: Ragged, columns: jax.Array) -> jax.Array:
        """Each token's position, as in transformers.

        Usually that is its column, so padding on the left takes up positions. With a `first_position`, the tokens other
        than the pad id are counted from there on, and the pad id has its own even where the mask keeps it.
        """
        if not self.config.first_position:
            return columns
        pad_id = self.config.first_position - 1
        counts = (ids.values != pad_id).astype(jnp.int32)
        if any((sharding := jax.typeof(counts).sharding).spec):  # a sequence may lie across two shards
            counts = jax.sharding.reshard(counts, NamedSharding(sharding.mesh, PartitionSpec()))
        before = jnp.cumsum(counts) - counts
        sequence_starts = jnp.arange(len(counts)) - ids.position_ids
        return pad_id + counts * (before - before[sequence_starts] + 1)

    def _relative_bias(self) -> jax.Array | None:
        if self.bucket_bias is None:
            return None
        # A masked sum, because the gradient of a lookup would add in no fixed order on a GPU.
        table = self.bucket_bias[...].astype(jnp.float32)
        is_in_bucket = np.arange(len(table))[:, None] == np.array(self.config.relative_buckets)
        return jnp.where(is_in_bucket[:, None, :], table[:, :, None], 0).sum(axis=0)

    def _token_table(self) -> jax.Array:
        return self.embeddings.tokens[...]

    def _outline(self, blueprint: Blueprint) -> "Encoder":
        return Encoder(blueprint, rngs=nnx.Rngs())
