"""The task of GPT-2, Llama and BLOOM."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jax_ops.checkpoint.reading import Checkpoint
from jax_ops.engine.feed import Bursts, answer_promptly, may_stall
from jax_ops.engine.memory import out_of_memory_advice
from jax_ops.engine.requests import RecordError
from jax_ops.models.decoder import DECODERS
from jax_ops.models.generation import Generator, Settings
from jax_ops.text.inputs import as_records, check_text
from jax_ops.text.model import TextModel
from jax_ops.text.results import Generation
from jax_ops.text.tokenize.chat import ChatTemplate
from jax_ops.text.tokenize.continuation import continuation, settled_text
from jax_ops.text.tokenize.reading import read_tokenizer
from jax_ops.text.tokenize.settings import TokenizerSettings
from jax_ops.text.tokenize.starts import encode_starts

_LONG_PROMPT = 100_000  # characters; a longer one is not tokenised whole just to tell by how much it is too long


class DecoderModel(TextModel):
    def __init__(self, checkpoint: Checkpoint, dtype: Any, max_batch_tokens: int | None) -> None:
        tokenizer_settings = TokenizerSettings(checkpoint)
        tokenizer = read_tokenizer(checkpoint, tokenizer_settings)
        self._chat = ChatTemplate(checkpoint, tokenizer_settings)
        model = DECODERS[checkpoint.model_type].from_pretrained(checkpoint, dtype=dtype)
        self._generator = Generator(model, max_batch_tokens)
        super().__init__(checkpoint, model, tokenizer, ["generate"])

    def describe(self) -> dict[str, Any]:
        return super().describe() | {
            "dtype": self._module.dtype.name,
            "max_length": self._module.config.max_length,
            "max_batch_tokens": self._generator.budget,
            "chat_template": bool(self._chat.source),
        }

    def generate(
        self,
        prompts: Any,
        max_new_tokens: int = 64,
        num_beams: int = 1,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        *,
        on_text: Callable[[str], Any] | None = None,
    ) -> Any:
        """A `Generation` that continues each prompt: a string, or a list of chat messages.

        Temperature 0 is greedy, or beam search with `num_beams` over 1; a higher one samples, and `seed` repeats the
        result. `on_text` gets the text of a single prompt piece by piece. docs/generation.md has the details.
        """
        settings = Settings(max_new_tokens, num_beams, temperature, top_k, top_p, seed)
        records, lone = _as_prompts(prompts)
        encoded = list(self._encode(records))  # every prompt is checked before the first one runs
        if on_text is None:
            results = [self._generation(*pair) for pair in self._run([encoded], settings)]
            return results[0] if lone else results
        if len(encoded) != 1:
            raise ValueError(f"on_text follows one prompt, got {len(encoded)}")
        result = self._generate_aloud(encoded[0], settings, on_text)
        return result if lone else [result]

    def _stream(self, task: str, records: Iterable[Any], **options: Any) -> Iterator[Generation]:
        settings, (prompts, _) = Settings(**options), _as_prompts(records)

        def run(bursts: Bursts[np.ndarray]) -> Iterator[Generation]:
            return (self._generation(*pair) for pair in self._run(bursts, settings))

        return answer_promptly(self._encode(prompts), run, on_thread=may_stall(prompts))

    def _run(self, *args: Any, **options: Any) -> Iterator[tuple[np.ndarray, list[int]]]:
        with out_of_memory_advice(f"lower max_batch_tokens, which is {self._generator.budget}, or num_beams"):
            yield from self._generator.run(*args, **options)

    def _encode(self, prompts: Iterable[Any]) -> Iterator[np.ndarray]:
        for index, prompt in enumerate(prompts):
            if is_chat := isinstance(prompt, list | tuple):
                try:
                    prompt = self._chat.render(prompt)
                except ValueError as error:
                    raise RecordError("prompts", index, str(error)) from error
            text, limit = check_text("prompts", index, prompt), self._module.config.max_length
            if len(text) > _LONG_PROMPT and len(encode_starts(self._tokenizer, [text], limit + 1)[0]) > limit:
                reason = f"has {len(text)} characters, which make more than the model's limit of {limit} tokens"
                raise RecordError("prompts", index, reason)
            encoding = self._tokenizer.encode(text, add_special_tokens=not is_chat)  # a template writes those itself
            yield self._generator.check(index, encoding.ids)

    def _generate_aloud(self, prompt: np.ndarray, settings: Settings, on_text: Callable[[str], Any]) -> Generation:
        shown = 0

        def show(text: str) -> None:
            nonlocal shown
            if len(text) > shown:
                on_text(text[shown:])
                shown = len(text)

        watch = lambda new_ids: show(settled_text(self._tokenizer, prompt.tolist(), new_ids))
        [(_, new_ids)] = self._run([[prompt]], settings, watch=watch)
        result = self._generation(prompt, new_ids)
        show(result.text)
        return result

    def _generation(self, prompt: np.ndarray, new_ids: list[int]) -> Generation:
        ended = new_ids[-1] in self._module.config.eos_ids
        text = continuation(self._tokenizer, prompt.tolist(), new_ids[: len(new_ids) - ended])
        return Generation(text, new_ids, "eos" if ended else "length")


def _as_prompts(prompts: Any) -> tuple[Iterable[Any], bool]:
    """The prompts, unchecked, and whether there was a lone string or chat."""
    is_chat = isinstance(prompts, list | tuple) and prompts and isinstance(prompts[0], Mapping)
    return ([prompts], True) if is_chat else as_records("prompts", prompts)
