"""What `jax_ops.load` returns."""

from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import numpy as np
from tokenizers import Tokenizer

from jax_ops.checkpoint.reading import Checkpoint


class TextModel:
    """Texts in, results out, in the order of the input. One model may be called from several threads.

    Texts come as a list, an iterator, or a NumPy or pandas column. A lone string gives one result, not a list. An
    option that is None takes what the checkpoint says. Texts that are cut to `max_length` tokens cause one
    warning a call.

    Attributes:
        tasks: The methods that this checkpoint has a head for. The others raise `ValueError`.
    """

    def __init__(self, checkpoint: Checkpoint, module: Any, tokenizer: Tokenizer, tasks: Iterable[str]) -> None:
        self._name, self._model_type = checkpoint.name, checkpoint.model_type
        self._module, self._tokenizer, self.tasks = module, tokenizer, tuple(tasks)

    def __getstate__(self) -> dict[str, Any]:
        # A copy of a tokenizer forgets this one setting.
        return vars(self) | {"encode_special_tokens": self._tokenizer.encode_special_tokens}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._tokenizer.encode_special_tokens = vars(self).pop("encode_special_tokens", False)

    def __repr__(self) -> str:
        return f"<{self._model_type} model {self._name!r} for {', '.join(self.tasks)}>"

    def describe(self) -> dict[str, Any]:
        """The model's tasks, limits and defaults."""
        return {"model_type": self._model_type, "tasks": list(self.tasks)}

    def embed(
        self,
        texts: Any,
        prefix: str = "",
        max_length: int | None = None,
        pooling: str | None = None,
        normalize: bool | None = None,
    ) -> np.ndarray:
        """float32 `[n, E]`. `prefix` goes before each text, and `pooling` is "mean", "cls" or "max"."""
        self._refuse("embed")

    def rerank(self, query: Any, passages: Any, max_length: int | None = None) -> Any:
        """float32 `[n]`: the raw logit of each passage, for one query or for a query each."""
        self._refuse("rerank")

    def answer(self, questions: Any, contexts: Any, max_length: int | None = None) -> Any:
        """An `Answer` from each context. A long one is read in overlapping windows of `max_length` tokens."""
        self._refuse("answer")

    def classify(self, texts: Any, max_length: int | None = None) -> Any:
        """A `Classification` of each text."""
        self._refuse("classify")

    def generate(self, prompts: Any, *args: Any, **options: Any) -> Any:
        """A `Generation` that continues each prompt."""
        self._refuse("generate")

    def tokenize(self, texts: Any, max_length: int | None = None) -> Any:
        """The int32 ids that an encoder reads for each text, with its special tokens."""
        self._refuse("tokenize")

    def stream(self, task: str, records: Iterable[Any], **options: Any) -> Iterator[Any]:
        """The result of `task` for each record, as it comes, in memory that does not grow with their number.

        A record is a text, or a pair of texts for "rerank" and "answer". `options` are the task's keywords. An
        iterator is read on another thread, so that results come while it waits. If it fails, or a record is wrong, the
        results of all records before that come first.
        """
        self._require(task)
        return self._stream(task, records, **options)

    def _stream(self, task: str, records: Iterable[Any], **options: Any) -> Iterator[Any]:
        raise NotImplementedError

    def _require(self, task: str) -> None:
        if task not in self.tasks:
            self._refuse(task)

    def _refuse(self, task: str) -> NoReturn:
        raise ValueError(f"{self._name} cannot {task}: its tasks are {', '.join(self.tasks)}")
