"""What the device runs: `allocate` makes a pool, `prefill` reads prompts into it, and `decode` takes some steps."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._core import Implementation
from jax_ops.engine.generation.pages import PAGE_SIZE
from jax_ops.engine.protocol import Cache, Chunk, LanguageModel
from jax_ops.ops.sampling import Filters, sample


@dataclasses.dataclass(frozen=True)
class Plan:
    """What is compiled into all of a model's programs."""

    structure: jax.tree_util.PyTreeDef  # the weights come as a flat list: walking a module at each call is slow
    implementation: Implementation

    def model(self, weights: list[jax.Array]) -> LanguageModel:
        model: LanguageModel = jax.tree.unflatten(self.structure, weights)
        return model


class Mode(NamedTuple):
    """What is compiled into `decode`: all that any of its rows needs."""

    steps: int
    samples: bool = False
    penalises: bool = False
    logprobs: bool = False
    candidates: int = 0  # of each row, for beams


class Draws(NamedTuple):
    filters: Filters
    seeds: jax.Array  # uint32 [B, 2]
    counts: jax.Array  # the tokens that each row has drawn before


class Penalties(NamedTuple):
    factors: jax.Array
    history: jax.Array  # [B, capacity]: the tokens that the host knows, and then ids past the vocabulary


class Batch(NamedTuple):
    """The rows of `decode`. One with no steps only fills a place."""

    tokens: jax.Array  # to read first
    sources: jax.Array  # or else, where not negative, the row of `recent` that ends with it
    lengths: jax.Array  # with that token
    steps: jax.Array
    page_table: jax.Array
    copies: jax.Array | None  # [2, B]: pages to copy from and to, before the first step
    draws: Draws | None
    penalties: Penalties | None


class Decoded(NamedTuple):
    ids: jax.Array  # [rows of the arena, steps of the pace]; a row repeats its last id to the end
    logprobs: jax.Array | None  # [B, steps]
    candidates: tuple[jax.Array, jax.Array, jax.Array] | None  # the fields of `Candidates`


@functools.partial(jax.jit, static_argnums=(0, 1), keep_unused=True)  # the weights decide where the pool lies
def allocate(plan: Plan, sizes: tuple[int, int, int], weights: list[jax.Array]) -> tuple[list[Cache], jax.Array]:
    """The pool, and a first `recent` for `decode`."""
    pages, rows, steps = sizes
    return plan.model(weights).empty_caches(pages, PAGE_SIZE), jnp.zeros((rows, steps), jnp.int32)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="caches")
def prefill(
    plan: Plan, capacity: int, weights: list[jax.Array], caches: list[Cache], chunk: Chunk
) -> tuple[list[Cache], jax.Array]:
    """Also returns something to wait for, since the caches are donated to the next program at once."""
    caches = plan.model(weights).prefill(chunk, caches, capacity, plan.implementation)
    return caches, caches[-1].values[0, 0, :, 0] if caches else chunk.ids


class _State(NamedTuple):
    caches: list[Cache]
    tokens: jax.Array
    seen: jax.Array | None  # [B, V], for the penalties


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="caches")
def decode(
    plan: Plan, mode: Mode, weights: list[jax.Array], caches: list[Cache], batch: Batch, recent: jax.Array
) -> tuple[list[Cache], Decoded]:
    """`recent` holds the ids of the call before, which the host has not seen yet."""
    model, unseen = plan.model(weights).for_many_steps(), recent[batch.sources]
    tokens = jnp.where(batch.sources < 0, batch.tokens, unseen[:, -1])
    if batch.copies is not None:
        origins, targets = batch.copies
        caches = jax.tree.map(lambda pages: pages.at[targets].set(pages[origins], mode="drop"), caches)
    seen = None
    if batch.penalties is not None:
        seen = _mark(jnp.zeros((len(tokens), model.limits.vocab_size), bool), batch.penalties.history)
        seen = _mark(seen, jnp.where(batch.sources[:, None] < 0, tokens[:, None], unseen))

    # A GPU waits for the host at each test of a loop's condition, but not in a loop of a fixed length.
    step = functools.partial(_step, model, plan.implementation, mode, batch)
    state, decoded = jax.lax.scan(step, _State(caches, tokens, seen), jnp.arange(mode.steps, dtype=jnp.int32))
    ids = jnp.pad(decoded.ids.T, [(0, len(recent) - len(tokens)), (0, recent.shape[1] - mode.steps)], mode="edge")
    logprobs = None if decoded.logprobs is None else decoded.logprobs.T
    return state.caches, Decoded(ids, logprobs, jax.tree.map(lambda x: x[0], decoded.candidates))


def _step(
    model: LanguageModel,
    implementation: Implementation,
    mode: Mode,
    batch: Batch,
    state: _State,
    index: jax.Array,
) -> tuple[_State, Decoded]:
    is_running = index < batch.steps
    lengths = jnp.where(is_running, batch.lengths + index, 0)
    logits, caches = model.step(state.tokens, batch.page_table, lengths, state.caches, implementation)

    def penalised(scores: jax.Array) -> jax.Array:
        if batch.penalties is None or state.seen is None:
            return scores
        wide, factors = scores.astype(jnp.float32), batch.penalties.factors[:, None]
        largest = jnp.finfo(scores.dtype).max  # type: ignore[no-untyped-call]
        lowered = jnp.where(wide < 0, wide * factors, wide / factors).clip(-largest, largest)
        return jnp.where(state.seen, lowered.astype(scores.dtype), scores)

    if (draws := batch.draws) is None:
        chosen = penalised(logits).argmax(-1).astype(jnp.int32)
    else:
        counts = draws.counts + index
        chosen = sample(penalised(logits), draws.filters, draws.seeds, counts, implementation=implementation)
    tokens = jnp.where(is_running, chosen, state.tokens)

    logprobs, candidates = jax.nn.log_softmax(logits.astype(jnp.float32)), None
    if mode.candidates:
        scores, ids = jax.lax.top_k(penalised(logprobs), mode.candidates)
        candidates = ids, scores, jnp.take_along_axis(logprobs, ids, axis=1)
    own = jnp.take_along_axis(logprobs, chosen[:, None], axis=1)[:, 0] if mode.logprobs else None
    seen = None if state.seen is None else _mark(state.seen, tokens[:, None])
    return _State(caches, tokens, seen), Decoded(tokens, own, candidates)


def _mark(seen: jax.Array, ids: jax.Array) -> jax.Array:
    return seen.at[jnp.arange(len(seen))[:, None], ids].set(True, mode="drop")
