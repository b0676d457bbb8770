"""A decoder's input: token or prompt embeddings, plus positions."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from jax_ops._core import Fault, Implementation, Op, Problem, twin
from jax_ops._core.arguments import axis_size
from jax_ops._core.signature import Signature
from jax_ops._core.values import lengths_outside
from jax_ops.ops import costs
from jax_ops.ops.ragged.batch import look_up
from jax_ops.ops.ragged.many_arrays import concatenate_many


def _embed(
    table: jax.Array,
    pos_table: jax.Array | None,
    ids: jax.Array,
    start_step: jax.Array,
    prompt: jax.Array | None,
    slots: jax.Array,
    in_prompt: jax.Array,
) -> jax.Array:
    """In float32, for `ids[B, ..., S]`. Where `in_prompt`, the row is `prompt[b, slot]` instead of the token's."""
    # Widened before the lookup, so that the gradient of a frequent id is summed in float32 too.
    rows = look_up(table.astype(jnp.float32), ids)
    if prompt is not None:
        rows = jnp.where(in_prompt[..., None], jax.vmap(look_up)(prompt.astype(jnp.float32), slots), rows)
    if pos_table is not None:
        positions = start_step - 1 + jnp.arange(ids.shape[-1], dtype=jnp.int32)
        rows += look_up(pos_table.astype(jnp.float32), positions)
    return rows


def _known(ids: jax.Array, table: jax.Array) -> jax.Array:
    return (ids >= 0) & (ids < len(table))


def _lookup_faults(
    table: jax.Array,
    pos_table: jax.Array | None,
    ids: jax.Array,
    is_token: jax.Array,
    start_step: jax.Array,
    longest: int | jax.Array,
) -> Iterator[Fault]:
    message = f"input_ids holds {{}}, outside the {len(table)} rows of embedding_table"
    yield Fault.where(is_token & ~_known(ids, table), ids, message)
    if pos_table is not None:
        yield Fault.where(start_step < 1, start_step, "start_step counts from 1, got {}")
        message = f"start_step and the lengths reach position {{}}, outside the {len(pos_table)} rows of pos_table"
        passes_table = (longest > 0) & (start_step - 1 > len(pos_table) - longest)
        first_outside = jnp.maximum(start_step - 1, len(pos_table))
        yield Fault.where(passes_table, first_outside, message)


def _prompt_slots(
    ids: jax.Array, prompt: jax.Array | None, prompt_rows: jax.Array | None, first_id: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Which ids name a prompt row, and that row: -1 where their sequence's prompt lacks it."""
    if prompt is None or first_id is None:
        return jnp.zeros_like(ids, bool), ids
    limit = prompt.shape[1] if prompt_rows is None else prompt_rows[:, None]
    in_prompt, slots = ids >= first_id, ids - first_id
    return in_prompt, jnp.where(slots < limit, slots, -1)


def _embedding(
    table: jax.Array,
    pos_table: jax.Array | None,
    ids: jax.Array,
    start_step: jax.Array,
    prompt: jax.Array | None,
    prompt_rows: jax.Array | None,
    first_id: jax.Array | None,
    *,
    length: int,
) -> tuple[jax.Array, jax.Array]:
    ids = ids[:, :length]
    in_prompt, slots = _prompt_slots(ids, prompt, prompt_rows, first_id)
    hidden = _embed(table, pos_table, ids, start_step, prompt, slots, in_prompt)
    tokens = jnp.where(~in_prompt & _known(ids, table), ids, 0)
    if prompt is not None:
        places = jnp.where(in_prompt, length, jnp.cumsum(~in_prompt, axis=1) - 1)
        tokens = jax.vmap(lambda row, at: jnp.zeros_like(row).at[at].set(row, mode="drop"))(tokens, places)
    return hidden.astype(table.dtype), tokens.T


def _embedding_faults(
    table: jax.Array,
    pos_table: jax.Array | None,
    ids: jax.Array,
    start_step: jax.Array,
    prompt: jax.Array | None,
    prompt_rows: jax.Array | None,
    first_id: jax.Array | None,
    *,
    length: int,
) -> Iterator[Fault]:
    ids = ids[:, :length]
    in_prompt, slots = _prompt_slots(ids, prompt, prompt_rows, first_id)
    yield from _lookup_faults(table, pos_table, ids, ~in_prompt, start_step, length)
    yield Fault.where(in_prompt & (slots < 0), ids, "input_ids holds {}, past its sequence's rows of prompt_embedding")


def _check_length(problem: Problem) -> None:
    if problem["length"] > problem["S"]:
        raise ValueError(
            f"gpt_embedding: length must be at most the {problem['S']} columns of input_ids, got {problem['length']}"
        )


_EMBEDDING = Op(
    "gpt_embedding",
    "embedding_table: Float[V E], pos_table: Float[M E]?, input_ids: Index[B S], start_step: Index[],"
    " prompt_embedding: Float[B P E]?, prompt_rows: Index[B]?, prompt_id_start: Index[]?"
    " -> Float[B length E], Index[length B]",
    _embedding,
    independent=["B"],
    check=_check_length,
    faults=_embedding_faults,
    prefer_reference=costs.on_gpu,
)

_PROMPT_LIST = Signature("gpt_embedding", "embedding_table: Float[V E], prompt_embedding: Float[P E]*B ->")


@jax.jit
def _stack_prompts(table: jax.Array, prompts: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Prompts of different lengths as one padded array, and those lengths."""
    _PROMPT_LIST.match((table, prompts), {})
    rows = [len(prompt) for prompt in prompts]
    longest = max(rows, default=0)
    padded = [jnp.pad(prompt, ((0, longest - len(prompt)), (0, 0)))[None] for prompt in prompts]
    stacked = concatenate_many(padded) if padded else jnp.zeros((0, 0, table.shape[1]), table.dtype)
    return stacked, jnp.array(rows, jnp.int32)


def gpt_embedding(
    embedding_table: jax.Array,
    pos_table: jax.Array | None,
    input_ids: jax.Array,
    *,
    start_step: int | jax.Array = 1,
    length: int | None = None,
    prompt_embedding: jax.Array | Sequence[jax.Array] | None = None,
    prompt_id_start: int | jax.Array | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """`hidden[b, s] = embedding_table[input_ids[b, s]] + pos_table[start_step - 1 + s]`.

    In FasterTransformer: `invokeInputIdsEmbeddingLookupPosEncoding`.

    Args:
        embedding_table: `[V, E]`.
        pos_table: `[M, E]`, or `None` to add no positions.
        input_ids: Integers `[B, S]`.
        start_step: The step of the first column, counted from 1. It may be traced.
        length: Static. How many columns are read; by default, `S`.
        prompt_embedding: For prompt tuning: an array `[B, P, E]`, or a list of `[P_b, E]`.
        prompt_id_start: Goes with `prompt_embedding`. An id from here on reads
            `prompt_embedding[b][id - prompt_id_start]` in place of the table.

    Returns:
        `(hidden[B, length, E], output_ids[length, B])`. A prompt's ids are left out of `output_ids`, whose other ids
        close up, with zeros after them.
    """
    if (prompt_embedding is None) != (prompt_id_start is None):
        missing = "prompt_id_start" if prompt_id_start is None else "prompt_embedding"
        raise TypeError(f"gpt_embedding: prompt_embedding and prompt_id_start go together, but {missing} is None")
    prompt_rows = None
    if isinstance(prompt_embedding, list | tuple):
        prompt_embedding, prompt_rows = _stack_prompts(embedding_table, prompt_embedding)
    if length is None:
        length = axis_size(input_ids, -1)
    operands = (embedding_table, pos_table, input_ids, start_step, prompt_embedding, prompt_rows, prompt_id_start)
    return _EMBEDDING(*operands, length=length, implementation=implementation)


def _soft_prompt_embedding(
    table: jax.Array,
    pos_table: jax.Array | None,
    ids: jax.Array,
    lengths: jax.Array,
    prompt: jax.Array,
    prompt_lengths: jax.Array,
    start_step: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    columns, slots = ids.shape[2], prompt.shape[1]
    starts = prompt_lengths.clip(0, slots)[:, None, None]
    ends = starts + lengths.clip(0, columns)[..., None]
    steps = jnp.arange(slots + columns, dtype=jnp.int32)
    # Padded by a whole prompt, the ids can be rolled into place.
    ids = jnp.pad(ids, ((0, 0), (0, 0), (0, slots)))
    ids = jax.vmap(lambda beams, shift: jnp.roll(beams, shift, axis=1))(ids, starts[:, 0, 0])
    rows = _embed(table, pos_table, ids, start_step, prompt, jnp.zeros_like(ids) + steps, steps < starts)
    hidden = jnp.where((steps < ends)[..., None], rows, 0).astype(table.dtype)
    tokens = jnp.where((steps >= starts) & (steps < ends) & _known(ids, table), ids, 0)
    return hidden, tokens.transpose(2, 0, 1), ends[..., 0]


def _soft_prompt_faults(
    table: jax.Array,
    pos_table: jax.Array | None,
    ids: jax.Array,
    lengths: jax.Array,
    prompt: jax.Array,
    prompt_lengths: jax.Array,
    start_step: jax.Array,
) -> Iterator[Fault]:
    yield lengths_outside("input_lengths", lengths, "S", ids.shape[2])
    yield lengths_outside("prompt_lengths", prompt_lengths, "P", prompt.shape[1])
    is_token = jnp.arange(ids.shape[2]) < lengths[..., None]
    longest = (prompt_lengths[:, None] + lengths).max(initial=0)
    yield from _lookup_faults(table, pos_table, ids, is_token, start_step, longest)


_SOFT_PROMPT_EMBEDDING = Op(
    "gpt_soft_prompt_embedding",
    "embedding_table: Float[V E], pos_table: Float[M E]?, input_ids: Index[B W S], input_lengths: Index[B W],"
    " prompt_embedding: Weight[B P E], prompt_lengths: Index[B], start_step: Index[]"
    " -> Float[B W P+S E], Index[P+S B W], Index[B W]",
    _soft_prompt_embedding,
    independent=["B", "W"],
    faults=_soft_prompt_faults,
    prefer_reference=costs.on_gpu,
)


def gpt_soft_prompt_embedding(
    embedding_table: jax.Array,
    pos_table: jax.Array | None,
    input_ids: jax.Array,
    input_lengths: jax.Array,
    prompt_embedding: jax.Array,
    prompt_lengths: jax.Array,
    *,
    start_step: int | jax.Array = 1,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`gpt_embedding` for beams that start with a soft prompt. With `p = prompt_lengths[b]`, `n = input_lengths[b, w]`:

        rows = concatenate([prompt_embedding[b, :p], embedding_table[input_ids[b, w, :n]]])
        hidden[b, w, s] = rows[s] + pos_table[start_step - 1 + s]

    In FasterTransformer: `invokeInputIdsEmbeddingLookupPosEncodingSoftPrompt`.

    Args:
        embedding_table: `[V, E]`.
        pos_table: `[M, E]`, or `None` to add no positions.
        input_ids: Integers `[B, W, S]`.
        input_lengths: Integers `[B, W]`, from 0 to `S`.
        prompt_embedding: `[B, P, E]`, of the table's type or float32.
        prompt_lengths: Integers `[B]`, from 0 to `P`.
        start_step: The step of the first row, counted from 1. It may be traced.

    Returns:
        `(hidden[B, W, P+S, E], output_ids[P+S, B, W], lengths[B, W])`. The lengths are `p + n`, and `hidden` is zero
        from there on. `output_ids` holds the tokens at their places, and 0 elsewhere.
    """
    operands = (embedding_table, pos_table, input_ids, input_lengths, prompt_embedding, prompt_lengths, start_step)
    return _SOFT_PROMPT_EMBEDDING(*operands, implementation=implementation)


ref_gpt_embedding = twin(gpt_embedding)
ref_gpt_soft_prompt_embedding = twin(gpt_soft_prompt_embedding)
