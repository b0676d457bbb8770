"""Renders chat messages with a checkpoint's template. A template is untrusted, so it runs in Jinja's sandbox."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jax_ops.models.checkpoint import Checkpoint
from jax_ops.models.hub import first_line
from jax_ops.text.tokenizer_settings import TokenizerSettings


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint, settings: TokenizerSettings) -> None:
        path, source = checkpoint.file("chat_template.jinja"), settings.values.get("chat_template")
        if isinstance(source, list):
            source = next((entry.get("template") for entry in source if entry.get("name") == "default"), None)
        self.source = path.read_text("utf-8", "replace") if path else source
        self._tokens = {role: token.content for role, token in settings.named_tokens.items()}

    def render(self, messages: Sequence[Any]) -> str:
        """The text of the conversation, up to where the assistant's reply starts."""
        if not self.source:
            raise ValueError("is a list of chat messages, but the model has no chat template; pass a string")
        if not messages:
            raise ValueError("is a chat with no messages")
        for message in messages:
            if not isinstance(message, Mapping) or not all(isinstance(message.get(key), str) for key in _KEYS):
                raise ValueError(f'must hold messages with a string "role" and "content", got {message!r:.60}')
        try:
            return _compile(self.source).render(messages=messages, add_generation_prompt=True, **self._tokens)
        except Exception as error:  # a template can fail in any way that an expression can
            raise ValueError(f"cannot be rendered with the chat template: {first_line(error)}") from error


_KEYS = ("role", "content")


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    """With the settings and helpers that templates written for transformers count on."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals.update(
        raise_exception=_refuse, strftime_now=lambda pattern: datetime.datetime.now().strftime(pattern), tools=None
    )
    return environment.from_string(source)
