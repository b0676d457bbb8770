"""The two programs of generation: `start` reads the prompts into a cache, and `advance` decodes from it."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._core import Implementation
from jax_ops.engine.search import Progress, Prompts, Search
from jax_ops.models.decoder_layers import Cache, Network, rotation, slopes
from jax_ops.ops.attention import varlen_attention
from jax_ops.ops.attention.cache import kv_append
from jax_ops.ops.attention.decode import rotate
from jax_ops.ops.gpt.contexts import find_context_dups, uncompact_outputs
from jax_ops.ops.ragged.batch import locate_rows, take_rows
from jax_ops.ops.ragged.padding import jagged_to_padded_dense, padded_dense_to_jagged


@dataclasses.dataclass(frozen=True)
class Plan:
    """What is compiled in, besides the shapes."""

    structure: Any  # of the network, whose weights come as a flat list: walking a module at each call is slow
    implementation: Implementation
    most_prefill_tokens: int
    steps_between_checks: int

    def network(self, weights: list[jax.Array]) -> Network:
        return jax.tree.unflatten(self.structure, weights)


class State(NamedTuple):
    progress: Progress
    caches: list[Cache]  # each [B * W, S, G, D]


@functools.partial(jax.jit, static_argnums=0)
def start(
    plan: Plan, weights: list[jax.Array], search: Search, prompts: Prompts, ids: jax.Array, soft_rows: jax.Array | None
) -> State:
    """Prefills the distinct prompts among `ids[B, S]`, and chooses the first tokens. `S` is the cache's capacity."""
    network, (batch, capacity), how = plan.network(weights), ids.shape, {"implementation": plan.implementation}
    _, to_distinct, firsts, count = find_context_dups(ids, prompts.lengths, **how)
    lengths = jnp.where(jnp.arange(batch) < count, prompts.lengths[firsts], 0)
    offsets = jnp.cumulative_sum(lengths, include_initial=True)
    chunk = min(plan.most_prefill_tokens, max(1, ids.size // 8))
    packed = padded_dense_to_jagged(ids[firsts], offsets, -(-ids.size // chunk) * chunk, **how)
    last_hidden, packed_caches = _prefill(network, packed, offsets, soft_rows, chunk, capacity, plan.implementation)

    spread = lambda distinct: uncompact_outputs(distinct, jnp.repeat(to_distinct, search.width), **how)
    caches = jax.tree.map(lambda rows: spread(jagged_to_padded_dense(rows, offsets, capacity, **how)), packed_caches)
    logits = network._logits(spread(last_hidden), plan.implementation)
    return State(search.extend(prompts, search.begin(prompts, capacity), logits)[0], caches)


def _prefill(
    network: Network,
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
    config = network.config
    heads, kv_heads, all_positions = config.num_heads, config.num_kv_heads, locate_rows(offsets, len(ids))[1]

    def read_chunk(index: jax.Array, state: tuple[jax.Array, list[Cache]]) -> tuple[jax.Array, list[Cache]]:
        (last_hidden, caches), first = state, index * chunk
        tokens, positions = (jax.lax.dynamic_slice_in_dim(x, first, chunk) for x in (ids, all_positions))
        turn = rotation(config, positions)

        def attend(qkv: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
            q, *new = jnp.split(rotate(qkv, turn, kv_heads), [heads, heads + kv_heads], axis=1)
            k, v = (jax.lax.dynamic_update_slice_in_dim(*pair, first, 0) for pair in zip(cache, new, strict=True))
            context = varlen_attention(
                *(q, k, v, jnp.clip(offsets - first, 0, chunk), jnp.minimum(offsets, first + chunk)),
                max_seq_len_q=min(chunk, max_len),
                max_seq_len_k=max_len,
                causal=True,
                alibi_slopes=slopes(config),
                implementation=implementation,
            )
            return context, (k, v)

        hidden, caches = network._layers(network._embed(tokens, positions, soft_rows), attend, caches, implementation)
        last = offsets[1:] - 1 - first
        return jnp.where(last[:, None] >= 0, take_rows(hidden, last, True), last_hidden), caches

    empty = jnp.zeros((len(ids), kv_heads, config.head_size), network.dtype)
    state = jnp.zeros((len(offsets) - 1, config.hidden_size), network.dtype), [(empty, empty)] * config.num_layers
    return jax.lax.fori_loop(0, (offsets[-1] + chunk - 1) // chunk, read_chunk, state)


@functools.partial(jax.jit, static_argnums=0, donate_argnames="state")
def advance(
    plan: Plan, weights: list[jax.Array], search: Search, prompts: Prompts, state: State, steps: jax.Array
) -> State:
    """Decodes until every row has finished, or for at least `steps` steps."""
    dtype = plan.network(weights).dtype
    network = plan.network([weight.astype(dtype) for weight in weights])
    step = functools.partial(_step, network, search, prompts, plan.implementation)

    # A GPU waits for the host at each test of a loop's condition, but not in a loop of a fixed length.
    def run_between_checks(carry: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
        count = plan.steps_between_checks
        return carry[0] - count, jax.lax.fori_loop(0, count, lambda _, state: step(state), carry[1])

    goes_on = lambda carry: (carry[0] > 0) & carry[1].progress.lengths.any()
    return jax.lax.while_loop(goes_on, run_between_checks, (steps, state))[1]


def _step(network: Network, search: Search, prompts: Prompts, implementation: Implementation, state: State) -> State:
    progress = state.progress
    logits, caches = network._step(progress.tokens, progress.lengths, state.caches, implementation)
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
