"""The two programs of generation: `start` reads the prompts into a cache, and `advance` decodes from it."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._core import Implementation
from jax_ops.engine.protocol import Cache, LanguageModel
from jax_ops.engine.search import Progress, Prompts, Search
from jax_ops.ops.attention.cache import kv_append
from jax_ops.ops.gpt.contexts import find_context_dups, uncompact_outputs
from jax_ops.ops.ragged.batch import locate_rows, take_rows
from jax_ops.ops.ragged.padding import jagged_to_padded_dense, padded_dense_to_jagged


@dataclasses.dataclass(frozen=True)
class Plan:
    """What is compiled in, besides the shapes."""

    structure: jax.tree_util.PyTreeDef  # the weights come as a flat list: walking a module at each call is slow
    implementation: Implementation
    most_prefill_tokens: int
    steps_between_checks: int

    def model(self, weights: list[jax.Array]) -> LanguageModel:
        model: LanguageModel = jax.tree.unflatten(self.structure, weights)
        return model


class State(NamedTuple):
    progress: Progress
    caches: list[Cache]  # each [B * W, S, G, D]


@functools.partial(jax.jit, static_argnums=0)
def start(
    plan: Plan, weights: list[jax.Array], search: Search, prompts: Prompts, ids: jax.Array, soft_rows: jax.Array | None
) -> State:
    """Prefills the distinct prompts among `ids[B, S]`, and chooses the first tokens. `S` is the cache's capacity."""
    model, implementation = plan.model(weights), plan.implementation
    batch, capacity = ids.shape
    _, to_distinct, firsts, count = find_context_dups(ids, prompts.lengths, implementation=implementation)
    lengths = jnp.where(jnp.arange(batch) < count, prompts.lengths[firsts], 0)
    offsets = jnp.cumulative_sum(lengths, include_initial=True)
    chunk = min(plan.most_prefill_tokens, max(1, ids.size // 8))
    rows = math.ceil(ids.size / chunk) * chunk
    packed = padded_dense_to_jagged(ids[firsts], offsets, rows, implementation=implementation)
    last_hidden, packed_caches = _prefill(model, packed, offsets, soft_rows, chunk, capacity, implementation)

    def to_each_row(distinct: jax.Array) -> jax.Array:
        return uncompact_outputs(distinct, jnp.repeat(to_distinct, search.width), implementation=implementation)

    def padded(cache: jax.Array) -> jax.Array:
        return to_each_row(jagged_to_padded_dense(cache, offsets, capacity, implementation=implementation))

    logits = model.logits(to_each_row(last_hidden), implementation)
    progress, _ = search.extend(prompts, search.begin(prompts, capacity), logits)
    return State(progress, jax.tree.map(padded, packed_caches))


def _prefill(
    model: LanguageModel,
    ids: jax.Array,
    offsets: jax.Array,
    soft_rows: jax.Array | None,
    chunk: int,
    max_len: int,
    implementation: Implementation,
) -> tuple[jax.Array, list[Cache]]:
    """The hidden state of each sequence's last token, and the packed keys and values of all.

    The packed tokens are read `chunk` at a time until the real ones end, wherever that cuts a sequence. So one
    program serves any lengths, with work that follows them.
    """
    limits, all_positions = model.limits, locate_rows(offsets, len(ids))[1]

    def read_chunk(index: jax.Array, state: tuple[jax.Array, list[Cache]]) -> tuple[jax.Array, list[Cache]]:
        (last_hidden, caches), first = state, index * chunk
        tokens, positions = (jax.lax.dynamic_slice_in_dim(x, first, chunk) for x in (ids, all_positions))
        hidden, caches = model.prefill(
            tokens,
            positions,
            caches,
            offsets=offsets,
            first=first,
            max_len=max_len,
            soft_rows=soft_rows,
            implementation=implementation,
        )
        last = offsets[1:] - 1 - first
        return jnp.where(last[:, None] >= 0, take_rows(hidden, last, True), last_hidden), caches

    empty = jnp.zeros((len(ids), *limits.cache_row), limits.dtype)
    state = jnp.zeros((len(offsets) - 1, limits.hidden_size), limits.dtype), [Cache(empty, empty)] * limits.num_layers
    last_hidden, caches = jax.lax.fori_loop(0, (offsets[-1] + chunk - 1) // chunk, read_chunk, state)
    return last_hidden, caches


@functools.partial(jax.jit, static_argnums=0, donate_argnames="state")
def advance(
    plan: Plan, weights: list[jax.Array], search: Search, prompts: Prompts, state: State, steps: jax.Array
) -> State:
    """Decodes until every row has finished, or for at least `steps` steps."""
    model = plan.model(weights).narrowed()
    step = functools.partial(_step, model, search, prompts, plan.implementation)

    # A GPU waits for the host at each test of a loop's condition, but not in a loop of a fixed length.
    def run_between_checks(carry: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
        count = plan.steps_between_checks
        return carry[0] - count, jax.lax.fori_loop(0, count, lambda _, state: step(state), carry[1])

    goes_on = lambda carry: (carry[0] > 0) & carry[1].progress.lengths.any()
    return jax.lax.while_loop(goes_on, run_between_checks, (steps, state))[1]


def _step(
    model: LanguageModel, search: Search, prompts: Prompts, implementation: Implementation, state: State
) -> State:
    progress = state.progress
    hidden, caches = model.step(progress.tokens, progress.lengths, state.caches, implementation)
    logits = model.logits(hidden, implementation)
    next_progress, parents = search.extend(prompts, progress, logits)
    if parents is None:
        return State(next_progress, caches)

    # The beams of a prompt share its part of the cache, so only what follows has to move.
    starts = jnp.repeat(prompts.lengths, search.width)
    slots = starts[:, None] + jnp.arange(progress.ids.shape[1])

    def follow_parents(cache: jax.Array) -> jax.Array:
        return kv_append(
            cache, cache.at[parents[:, None], slots].get(mode="clip"), starts, implementation=implementation
        )

    return State(next_progress, jax.tree.map(follow_parents, caches))
