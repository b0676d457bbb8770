"""Extractive question answering: windows over a context, and the best span among them as text."""

import collections
import dataclasses
import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jax_ops.engine.feed import Bursts, answer_promptly, may_stall
from jax_ops.engine.packing import Row
from jax_ops.ops.ragged.logits import bert_unpack_start_end_logits
from jax_ops.text.head import Encoded, Head
from jax_ops.text.inputs import Pair, Texts, as_pairs, check_pairs
from jax_ops.text.results import Answer
from jax_ops.text.tasks.pipeline import Pipeline
from jax_ops.text.tokenize.pieces import Window, overlap_of, windows
from jax_ops.text.tokenize.rows import Question
from jax_ops.text.tokenize.template import Template

_ARGUMENTS = ("questions", "contexts")
_WINDOW, _MAX_ANSWER_TOKENS = 384, 15

# Thai, Lao, Tibetan, Myanmar, Khmer, and the Chinese and Japanese scripts with their punctuation. What a tokenizer
# takes for a word there may be the whole text.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u2e80-\u312f\u3190-\ua4cf\uf900-\ufaff\ufe30-\ufe4f\uff00-\uff9f\U00020000-\U0003ffff]"
)


@dataclasses.dataclass(frozen=True)
class BestSpan(Head):
    """`[B, 3]`, the first and last token of the likeliest span within the context, and its score."""

    closing_tokens: int  # the special ones after the context

    def __call__(self, encoded: Encoded) -> jax.Array:
        model, hidden, seconds = encoded.model, encoded.hidden, encoded.seconds
        logits = bert_unpack_start_end_logits(model.token_logits(hidden).values, hidden.offsets, hidden.max_len)
        column = jnp.arange(hidden.max_len)
        in_context = (column >= seconds[:, None]) & (column < hidden.lengths[:, None] - self.closing_tokens)
        # The first token stands for "no answer here": it takes its share of the probability, but is never chosen.
        start, end = (
            jnp.where(in_context, jax.nn.softmax(side, where=in_context | (column == 0)), 0) for side in logits
        )
        end = jnp.pad(end, ((0, 0), (0, _MAX_ANSWER_TOKENS - 1)))
        ends = jnp.stack([end[:, extra : extra + hidden.max_len] for extra in range(_MAX_ANSWER_TOKENS)], axis=-1)
        scores = jnp.where(in_context[..., None], start[..., None] * ends, -1).reshape(len(start), -1)
        first, extra = jnp.divmod(scores.argmax(1), _MAX_ANSWER_TOKENS)
        return jnp.stack([first - seconds, first - seconds + extra, scores.max(1)], axis=1).astype(jnp.float32)


class Answerer:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._head = pipeline, BestSpan(len(pipeline.template.pair_after))

    def __call__(self, questions: Texts, contexts: Texts, max_length: int | None) -> Answer | list[Answer]:
        pairs, lone = as_pairs(_ARGUMENTS, questions, contexts)
        results = list(self._run([pairs], max_length))
        return results[0] if lone else results

    def stream(self, records: Iterable[Sequence[str]], max_length: int | None = None) -> Iterator[Answer]:
        run = functools.partial(self._run, max_length=max_length)
        return answer_promptly(check_pairs(_ARGUMENTS, records), run, on_thread=may_stall(records))

    def warm_up(self) -> None:
        self._pipeline.runner.warm_up(self._head, self._limit(None))

    def _limit(self, max_length: int | None) -> int:
        usual = min(_WINDOW, self._pipeline.defaults.max_length)
        return self._pipeline.pair_limit(usual if max_length is None else max_length)

    def _run(self, pairs: Bursts[Pair], max_length: int | None) -> Iterator[Answer]:
        pipeline, limit = self._pipeline, self._limit(max_length)
        cutter = _Windows(pipeline.template, limit)
        rows = map(cutter.rows, pipeline.rows.questions(pairs, cutter.question_room))
        return cutter.answers(pipeline.runner.run(self._head, rows, limit))


def _answer(window: Window, first: int, last: int, score: float) -> Answer:
    if not window.ids:
        return Answer("", 0, 0, 0.0)
    (first_token, first_word), (last_token, last_word) = window.token_and_word(first), window.token_and_word(last)
    start, end = first_token.start, last_token.stop
    while start > first_word.start and _is_inside_a_word(window.text, start):
        start -= 1
    while end < last_word.stop and _is_inside_a_word(window.text, end):
        end += 1
    text = window.text[start:end].lstrip()  # some tokenizers count the space before a word as part of it
    return Answer(text, end - len(text), end, score)


def _is_inside_a_word(context: str, place: int) -> bool:
    """Given that the tokenizer says so. A mark stays with its letter in any script."""
    around = context[place - 1 : place + 1]
    return not _UNSPACED.search(around) or unicodedata.category(around[-1]).startswith("M")


class _Windows:
    """Cuts contexts into overlapping windows, and remembers those until their spans come back."""

    def __init__(self, template: Template, length: int) -> None:
        self._template, self._room = template, length - template.pair_size
        self._overlap = min(overlap_of(length), self._room - 2)
        self.question_room = max(1, (self._room - self._overlap) // 2)  # so that each window moves on by as much
        self._waiting: collections.deque[Window] = collections.deque()

    def rows(self, questions: Iterable[Question]) -> Iterator[Row]:
        for question, context, pieces in questions:
            for window in windows(context, pieces, self._room - len(question), self._overlap):
                self._waiting.append(window)
                yield self._template.pair(question, window.ids)

    def answers(self, blocks: Iterable[NDArray[np.float32]]) -> Iterator[Answer]:
        """From the (first token, last token, score) of each window, in the order of `rows`."""
        best: Answer | None = None
        for first, last, score in itertools.chain.from_iterable(block.tolist() for block in blocks):
            window = self._waiting.popleft()
            if best is None or score > best.score:
                best = _answer(window, int(first), int(last), score)
            if window.is_last:
                yield best
                best = None
