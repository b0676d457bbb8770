"""A continuation of each prompt."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from jax_ops.engine.feed import Bursts, answer_promptly, may_stall
from jax_ops.engine.generation import Generator, Settings
from jax_ops.engine.memory import out_of_memory_advice
from jax_ops.engine.requests import RecordError
from jax_ops.text.inputs import as_records, check_text
from jax_ops.text.results import Generation
from jax_ops.text.tokenize.chat import ChatTemplate, Message
from jax_ops.text.tokenize.continuation import continuation, settled_text
from jax_ops.text.tokenize.starts import encode_starts

Prompt = str | Sequence[Message]
_PromptIds = NDArray[np.int32]

_LONG_PROMPT = 100_000  # characters; a longer one is not tokenised whole just to tell by how much it is too long


class TextGenerator:
    """Puts a tokenizer around a `Generator`, whose searches run on the device."""

    def __init__(self, generator: Generator, tokenizer: Tokenizer, chat: ChatTemplate) -> None:
        self._generator, self._tokenizer, self._chat = generator, tokenizer, chat

    def __call__(
        self, prompts: Prompt | Iterable[Prompt], settings: Settings, on_text: Callable[[str], object] | None
    ) -> Generation | list[Generation]:
        records, lone = _as_prompts(prompts)
        encoded = list(self._encode(records))  # every prompt is checked before the first one runs
        if on_text is None:
            results = list(self._run([encoded], settings))
        elif len(encoded) == 1:
            results = [self._generate_aloud(encoded[0], settings, on_text)]
        else:
            raise ValueError(f"on_text follows one prompt, got {len(encoded)}")
        return results[0] if lone else results

    def stream(self, records: Iterable[Prompt], **options: Any) -> Iterator[Generation]:
        """`options` are the fields of `Settings`."""
        settings = Settings(**options)
        prompts, _ = _as_prompts(records)
        run = lambda bursts: self._run(bursts, settings)
        return answer_promptly(self._encode(prompts), run, on_thread=may_stall(prompts))

    def warm_up(self) -> None:
        self._generator.warm_up(Settings())

    def _run(
        self, prompts: Bursts[_PromptIds], settings: Settings, watch: Callable[[list[int]], None] | None = None
    ) -> Iterator[Generation]:
        with out_of_memory_advice(f"lower max_batch_tokens, which is {self._generator.budget}, or num_beams"):
            for prompt, new_ids in self._generator.run(prompts, settings, watch=watch):
                yield self._generation(prompt, new_ids)

    def _encode(self, prompts: Iterable[object]) -> Iterator[_PromptIds]:
        limit = self._generator.limits.max_length
        for index, prompt in enumerate(prompts):
            is_chat = False
            if isinstance(prompt, list | tuple):
                prompt, is_chat = self._render(index, prompt), True
            text = check_text("prompts", index, prompt)
            if len(text) > _LONG_PROMPT and len(encode_starts(self._tokenizer, [text], limit + 1)[0]) > limit:
                reason = f"has {len(text)} characters, which make more than the model's limit of {limit} tokens"
                raise RecordError("prompts", index, reason)
            encoding = self._tokenizer.encode(text, add_special_tokens=not is_chat)  # a template writes those itself
            yield self._generator.check(index, encoding.ids)

    def _render(self, index: int, messages: Sequence[Message]) -> str:
        try:
            return self._chat.render(messages)
        except ValueError as error:
            raise RecordError("prompts", index, str(error)) from error

    def _generate_aloud(self, prompt: _PromptIds, settings: Settings, on_text: Callable[[str], object]) -> Generation:
        shown = 0

        def show(text: str) -> None:
            nonlocal shown
            if len(text) > shown:
                on_text(text[shown:])
                shown = len(text)

        def watch(new_ids: list[int]) -> None:
            show(settled_text(self._tokenizer, prompt.tolist(), new_ids))

        [result] = self._run([[prompt]], settings, watch)
        show(result.text)
        return result

    def _generation(self, prompt: _PromptIds, new_ids: list[int]) -> Generation:
        ended = new_ids[-1] in self._generator.limits.eos_ids
        text = continuation(self._tokenizer, prompt.tolist(), new_ids[:-1] if ended else new_ids)
        return Generation(text, new_ids, "eos" if ended else "length")


def _as_prompts(prompts: Prompt | Iterable[Prompt]) -> tuple[Iterable[object], bool]:
    """The prompts, unchecked, and whether there was a lone string or chat."""
    if isinstance(prompts, list | tuple) and prompts and isinstance(prompts[0], Mapping):
        return [prompts], True
    return as_records("prompts", prompts)
