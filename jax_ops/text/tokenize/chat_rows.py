"""From texts to sequences of ids by way of a chat template, as sentence-transformers has it."""

import functools
import itertools
from collections.abc import Iterable, Iterator

from tokenizers import Tokenizer

from jax_ops.engine.feed import Bursts
from jax_ops.engine.packing import Ids, Row
from jax_ops.text.inputs import Pair
from jax_ops.text.tokenize.chat import ChatTemplate
from jax_ops.text.tokenize.rows import characters, warn_of_truncation
from jax_ops.text.tokenize.starts import Encoder, encode_ahead

_PROBES = ("7 jade", "quartz 4096")  # two texts that end unlike each other, and that no template holds
_MOST_PROBE_TOKENS = 1 << 16


class ChatRowMaker:
    """Stands in for a `RowMaker`. A prefix is the system's message, and a chat that is cut keeps its closing tokens."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._encoder, self._template = Encoder(tokenizer), template

    def pairs(self, bursts: Bursts[str | Pair], limit: int, prefix: str = "") -> Bursts[Row]:
        cut = 0

        @functools.cache
        def form(is_pair: bool) -> tuple[bool, Ids]:
            return self._probe(is_pair, prefix)

        def encode(chunk: list[str | Pair]) -> Iterable[tuple[Ids, Ids]]:
            forms = [form(isinstance(record, tuple)) for record in chunk]
            chats = [self._render(record, prefix, as_parts) for record, (as_parts, _) in zip(chunk, forms, strict=True)]
            return zip(self._encoder.starts(chats, limit + 1), (closing for _, closing in forms), strict=True)

        def rows(records: Iterable[str | Pair]) -> Iterator[Row]:
            nonlocal cut
            for ids, closing in encode_ahead(records, characters, encode):
                if len(ids) > limit:
                    ids[max(0, limit - len(closing)) :] = closing[-limit:]
                    cut += 1
                yield ids, limit

        yield from map(rows, bursts)
        warn_of_truncation(cut, "text", limit)

    singles = pairs

    def _probe(self, is_pair: bool, prefix: str) -> tuple[bool, Ids]:
        """Whether the template wants each content as a list of parts, and the ids that it puts after the last."""
        records: list[str | Pair] = [_PROBES, (_PROBES[1], _PROBES[0])] if is_pair else [*_PROBES]
        for as_parts in False, True:
            chats = [self._render(record, prefix, as_parts) for record in records]
            if _PROBES[0] in chats[0] and (_PROBES[1] in chats[0] or not is_pair):
                first, second = self._encoder.starts(chats, _MOST_PROBE_TOKENS)
                from_the_end = zip(reversed(first), reversed(second), strict=False)
                shared = sum(1 for _ in itertools.takewhile(lambda ids: ids[0] == ids[1], from_the_end))
                return as_parts, first[len(first) - shared :]
        raise ValueError(f"the chat template leaves out the role {'query or document' if is_pair else 'user'}")

    def _render(self, record: str | Pair, prefix: str, as_parts: bool) -> str:
        turns = {"system": prefix} if prefix else {}
        turns |= {"user": record} if isinstance(record, str) else {"query": record[0], "document": record[1]}
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if as_parts else text}
            for role, text in turns.items()
        ]
        try:
            return self._template.render(messages, opens_reply=False)
        except ValueError as error:
            raise ValueError(f"a chat of the roles {', '.join(turns)} {error}") from error
