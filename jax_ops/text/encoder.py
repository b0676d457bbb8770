"""The tasks of the BERT family."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from tokenizers import normalizers

from jax_ops.checkpoint.reading import Checkpoint
from jax_ops.engine.feed import Bursts, answer_promptly, may_stall
from jax_ops.engine.requests import as_count
from jax_ops.models import Bert
from jax_ops.text import answers, heads
from jax_ops.text.defaults import POOLINGS, read_defaults
from jax_ops.text.inputs import as_pairs, as_texts, check_pairs, check_text
from jax_ops.text.model import TextModel
from jax_ops.text.results import Answer, Classification
from jax_ops.text.runner import Runner
from jax_ops.text.tokenize.reading import read_tokenizer
from jax_ops.text.tokenize.rows import Pair, RowMaker
from jax_ops.text.tokenize.settings import TokenizerSettings
from jax_ops.text.tokenize.template import Template

_PAIR_NAMES = {"rerank": ("query", "passages"), "answer": ("questions", "contexts")}


class EncoderModel(TextModel):
    def __init__(self, checkpoint: Checkpoint, dtype: Any, max_batch_tokens: int | None) -> None:
        settings = TokenizerSettings(checkpoint)
        tokenizer = read_tokenizer(checkpoint, settings)
        self._template = Template(checkpoint, tokenizer, settings.gives_token_types)
        model = Bert.from_pretrained(checkpoint, dtype=dtype)
        self._defaults = read_defaults(checkpoint, model.config.max_length, settings)
        if self._defaults.lowercase:
            steps = [normalizers.Lowercase(), tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        self._rows = RowMaker(tokenizer, self._template)
        self._runner = Runner(model, self._template.second_type, max_batch_tokens)
        problem = checkpoint.config.get("problem_type")
        self._multi_label = problem == "multi_label_classification"
        classes = len(model.labels) if model.classifier else 0
        served = {
            "embed": True,
            "rerank": classes == 1,
            "answer": model.span_head is not None,
            "classify": classes >= (1 if self._multi_label else 2) and problem != "regression",
        }
        super().__init__(checkpoint, model, tokenizer, filter(served.get, served))

    def describe(self) -> dict[str, Any]:
        labels = {"labels": list(self._module.labels)} if "classify" in self.tasks else {}
        return super().describe() | {
            "dtype": self._module.dtype.name,
            "embedding_size": self._module.config.hidden_size,
            "max_length": self._defaults.max_length,
            "max_batch_tokens": self._runner.budget,
            "pooling": self._defaults.pooling,
            "normalize": self._defaults.normalize,
            **labels,
        }

    def embed(
        self,
        texts: Any,
        prefix: str = "",
        max_length: int | None = None,
        pooling: str | None = None,
        normalize: bool | None = None,
    ) -> np.ndarray:
        texts, lone = as_texts("texts", texts)
        blocks = self._embed([texts], prefix, max_length, pooling, normalize)
        embeddings = np.empty((len(texts) if isinstance(texts, list) else 0, self._module.config.hidden_size), "f4")
        end = 0
        for block in blocks:
            start, end = end, end + len(block)
            if end > len(embeddings):  # in place, so that the result is never held twice
                embeddings.resize((end + end // 8, embeddings.shape[1]), refcheck=False)
            embeddings[start:end] = block
        embeddings.resize((end, embeddings.shape[1]), refcheck=False)
        return embeddings[0] if lone else embeddings

    def rerank(self, query: Any, passages: Any, max_length: int | None = None) -> Any:
        self._require("rerank")
        pairs, lone = as_pairs(_PAIR_NAMES["rerank"], query, passages)
        logits = np.fromiter(self._rerank([pairs], max_length), np.float32)
        return logits[0] if lone else logits

    def answer(self, questions: Any, contexts: Any, max_length: int | None = None) -> Any:
        self._require("answer")
        pairs, lone = as_pairs(_PAIR_NAMES["answer"], questions, contexts)
        return _collect(self._answer([pairs], max_length), lone)

    def classify(self, texts: Any, max_length: int | None = None) -> Any:
        self._require("classify")
        texts, lone = as_texts("texts", texts)
        return _collect(self._classify([texts], max_length), lone)

    def tokenize(self, texts: Any, max_length: int | None = None) -> Any:
        texts, lone = as_texts("texts", texts)
        bursts = self._rows.singles([texts], self._limit(max_length, self._template.size + 1))
        return _collect((np.array(ids, np.int32) for rows in bursts for ids, _ in rows), lone)

    def _stream(self, task: str, records: Iterable[Any], **options: Any) -> Iterator[Any]:
        def run(bursts: Bursts[Any]) -> Iterator[Any]:
            if task == "embed":
                return itertools.chain.from_iterable(self._embed(bursts, **options))
            return getattr(self, f"_{task}")(bursts, **options)

        checked = check_pairs(_PAIR_NAMES[task], records) if task in _PAIR_NAMES else as_texts("texts", records)[0]
        return answer_promptly(checked, run, on_thread=may_stall(records))

    def _embed(
        self,
        texts: Bursts[str],
        prefix: str = "",
        max_length: int | None = None,
        pooling: str | None = None,
        normalize: bool | None = None,
    ) -> Iterator[np.ndarray]:
        defaults = self._defaults
        if not isinstance(prefix, str):
            raise TypeError(f"prefix must be a string, got {type(prefix).__name__}")
        if pooling not in (None, *POOLINGS):
            raise ValueError(f"pooling must be one of {', '.join(POOLINGS)}, got {pooling!r}")
        if normalize not in (None, False, True):
            raise ValueError(f"normalize must be True, False or None, got {normalize!r}")
        prefix = check_text("prefix", 0, prefix or defaults.prefix)
        if prefix and not defaults.pools_prefix:
            raise ValueError(f"{self._name}: the pooling option include_prompt = false is not supported")
        head = heads.Embedding(pooling or defaults.pooling, defaults.normalize if normalize is None else normalize)
        limit = self._limit(max_length, self._template.size + 1)
        return self._runner.run(head, self._rows.singles(texts, limit, prefix), limit)

    def _classify(self, texts: Bursts[str], max_length: int | None = None) -> Iterator[Classification]:
        limit = self._limit(max_length, self._template.size + 1)
        rows = self._rows.singles(texts, limit, self._defaults.classifier_prefix)
        blocks = self._runner.run(heads.Logits(), rows, limit)
        return itertools.chain.from_iterable(map(self._classifications, blocks))

    def _classifications(self, logits: np.ndarray) -> Iterator[Classification]:
        labels, logits = self._module.labels, logits.astype(np.float64)
        totals = np.logaddexp(0, logits) if self._multi_label else np.logaddexp.reduce(logits, axis=1, keepdims=True)
        for best, probabilities in zip(logits.argmax(1), np.exp(logits - totals).tolist(), strict=True):
            yield Classification(labels[best], dict(zip(labels, probabilities, strict=True)))

    def _rerank(self, pairs: Bursts[Pair], max_length: int | None = None) -> Iterator[np.float32]:
        limit = self._limit(max_length, self._template.pair_size + 2)
        rows = self._rows.pairs(pairs, limit, self._defaults.classifier_prefix)
        blocks = self._runner.run(heads.Logits(), rows, limit)
        return itertools.chain.from_iterable(block[:, 0] for block in blocks)

    def _answer(self, pairs: Bursts[Pair], max_length: int | None = None) -> Iterator[Answer]:
        if max_length is None:
            max_length = min(answers.WINDOW, self._defaults.max_length)
        limit = self._limit(max_length, self._template.pair_size + 2)
        windows, head = answers.Windows(self._template, limit), heads.BestSpan(len(self._template.pair_after))
        return windows.answers(self._runner.run(head, self._rows.windows(pairs, windows), limit))

    def _limit(self, max_length: int | None, least: int) -> int:
        limit = self._defaults.max_length if max_length is None else as_count("max_length", max_length)
        if not least <= limit <= self._module.config.max_length:
            raise ValueError(f"max_length must lie between {least} and {self._module.config.max_length}, got {limit}")
        return limit


def _collect(results: Iterable[Any], lone: bool) -> Any:
    results = list(results)
    return results[0] if lone else results
