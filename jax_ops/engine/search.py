"""How logits become the next tokens: the likeliest, a sample, or beam search. All of it runs on the device."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

NO_TOKEN = -1


class Prompts(NamedTuple):
    """What is fixed for each of the `B` prompts of a batch. One of length 0 only fills a place."""

    lengths: jax.Array
    allowed: jax.Array  # how many new tokens it may get
    seeds: jax.Array  # uint32 [B, 2]


class Beams(NamedTuple):
    ids: jax.Array  # [B, W, N]: the new tokens of the beams that go on
    log_probabilities: jax.Array  # [B, W]
    finished_scores: jax.Array  # [B, W]: those of the best finished sequences, falling


class Progress(NamedTuple):
    """The state of a search, whose rows are the `W` beams of each prompt in turn."""

    tokens: jax.Array  # [B * W]: the latest, which the model has still to read
    lengths: jax.Array  # [B * W]: with the prompt and that token; 0 once the row has finished
    ids: jax.Array  # [B, N]: the result so far, then NO_TOKEN
    beams: Beams | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampling:
    """One sequence for each prompt. Without a temperature it is greedy."""

    eos_ids: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def width(self) -> int:
        return 1

    def begin(self, prompts: Prompts, capacity: int) -> Progress:
        ids = jnp.full((len(prompts.lengths), capacity), NO_TOKEN, jnp.int32)
        return Progress(jnp.zeros_like(prompts.lengths), prompts.lengths, ids)

    def extend(self, prompts: Prompts, progress: Progress, logits: jax.Array) -> tuple[Progress, None]:
        running, count = progress.lengths > 0, progress.lengths - prompts.lengths
        tokens = logits.argmax(-1) if self.temperature is None else jax.vmap(self._draw)(logits, prompts.seeds, count)
        tokens = tokens.astype(jnp.int32)
        ids = jnp.where(_column(progress.ids, count, running), tokens[:, None], progress.ids)
        running &= ~_is_among(tokens, self.eos_ids) & (count + 1 < prompts.allowed)
        return Progress(tokens, jnp.where(running, progress.lengths + 1, 0), ids), None

    def _draw(self, logits: jax.Array, seed: jax.Array, count: jax.Array) -> jax.Array:
        assert self.temperature is not None
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), count)
        logits = (logits.astype(jnp.float32) - logits.max()) / self.temperature
        if self.top_k is None and self.top_p is None:
            return jax.random.categorical(key, logits)
        logits, tokens = jax.lax.top_k(logits, min(self.top_k or len(logits), len(logits)))
        if self.top_p is not None:
            likelier = jnp.cumulative_sum(jax.nn.softmax(logits), include_initial=True)[:-1]
            logits = jnp.where(likelier < self.top_p, logits, -jnp.inf)
        return tokens[jax.random.categorical(key, logits)]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class BeamSearch:
    """The search of transformers with length penalty 1 and no early stopping: a score is a mean log-probability."""

    eos_ids: tuple[int, ...]
    width: int
    most_tokens: int

    def begin(self, prompts: Prompts, capacity: int) -> Progress:
        batch, lengths = len(prompts.lengths), jnp.repeat(prompts.lengths, self.width)
        ids = jnp.full((batch, self.width, min(self.most_tokens, capacity)), NO_TOKEN, jnp.int32)
        nothing = jnp.full((batch, self.width), -jnp.inf, jnp.float32)
        return Progress(jnp.zeros_like(lengths), lengths, ids[:, 0], Beams(ids, nothing.at[:, 0].set(0), nothing))

    def extend(self, prompts: Prompts, progress: Progress, logits: jax.Array) -> tuple[Progress, jax.Array]:
        """Also returns the row that each row now continues."""
        assert progress.beams is not None
        width, beams, lengths = self.width, progress.beams, progress.lengths[:: self.width]
        batch, vocab_size = jnp.arange(len(lengths))[:, None], logits.shape[-1]
        running, count = lengths > 0, lengths - prompts.lengths

        # So many candidates that `width` of them go on even if every beam's best ones are EOS.
        totals = jax.nn.log_softmax(logits.astype(jnp.float32)) + beams.log_probabilities.reshape(-1, 1)
        kept = min(max(2, 1 + len(self.eos_ids)), vocab_size) * width
        totals, choices = jax.lax.top_k(totals.reshape(len(lengths), -1), kept)
        parents, tokens = jnp.divmod(choices, vocab_size)
        ids = jnp.where(_column(progress.ids, count, running)[:, None], tokens[..., None], beams.ids[batch, parents])
        ends = _is_among(tokens, self.eos_ids) | (count + 1 >= prompts.allowed)[:, None]

        new_tokens = jnp.maximum(count + 1, 1)[:, None]
        scores = jnp.where(ends & running[:, None], totals / new_tokens, -jnp.inf)[:, :width]
        finished_scores, ranked = jax.lax.top_k(jnp.concatenate([beams.finished_scores, scores], axis=1), width)
        best = ranked[:, :1] - width  # negative where the former best stands
        best_ids = jnp.where(best >= 0, ids[batch, best][:, 0], progress.ids)

        totals, chosen = jax.lax.top_k(jnp.where(ends, -jnp.inf, totals), width)
        running &= (totals / new_tokens)[:, 0] > finished_scores[:, -1]
        lengths = jnp.repeat(jnp.where(running, lengths + 1, 0), width)
        beams = Beams(ids[batch, chosen], totals, finished_scores)
        rows = (batch * width + parents[batch, chosen]).ravel()
        return Progress(tokens[batch, chosen].ravel(), lengths, best_ids, beams), rows


Search = Sampling | BeamSearch


def _column(ids: jax.Array, count: jax.Array, running: jax.Array) -> jax.Array:
    """Where in `ids[B, N]` the next token of each running prompt goes."""
    return (jnp.arange(ids.shape[1]) == count[:, None]) & running[:, None]


def _is_among(tokens: jax.Array, ids: tuple[int, ...]) -> jax.Array:
    return (tokens[..., None] == jnp.array(ids, jnp.int32)).any(-1)
