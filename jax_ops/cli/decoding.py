"""Bytes to text, as they come."""

import codecs
import io
import math
import re
from collections.abc import Iterator
from typing import Protocol

import charset_normalizer

WINDOWS = "cp1252"
UNDECODED = "\udc80"  # stands for bytes that do not decode, so that the fault is told with its line

_BLOCK_BYTES, _MOST_SAMPLE_BYTES = 1 << 16, 16 << 20
_NOT_ASCII = re.compile(rb"[^\x01-\x7f]")
# Bytes beside which a character ends in each of the encodings. After these four, UTF-16 is inside a surrogate pair.
_LINE_END, _ASCII = re.compile(rb"(?<![\xd8-\xdb])[\r\n]"), re.compile(rb"(?<![\xd8-\xdb])[\x00-\x7f]")

_ENCODINGS = ["utf_8", "utf_16", "utf_32", WINDOWS]
# Nearly any short sample reads as one of these, so they are offered only where the input starts as they do.
_WITHOUT_MARK = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
# Cyrillic or Japanese scores worse than this as Windows-1252. So may "£5", which is too short to judge.
_MOST_CHAOS, _LEAST_EVIDENCE = 0.6, 8

codecs.register_error("jax_ops.mark", lambda error: (UNDECODED, error.end))


class Stream(Protocol):
    """Unbuffered: it gives what is there, and does not wait for the rest."""

    def read(self, size: int, /) -> bytes: ...


class Text:
    """The text of a stream, in blocks that never end between CR and LF.

    Attributes:
        encoding: The one that was given or found. Until one is found, and if none is, "ascii".
    """

    def __init__(self, stream: Stream, encoding: str | None) -> None:
        self._blocks = iter(lambda: stream.read(_BLOCK_BYTES), b"")
        self._is_open = not encoding
        self.encoding = encoding or "ascii"
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise ValueError(f"--encoding: no text encoding is called {encoding!r}") from None

    def __iter__(self) -> Iterator[str]:
        line_ends, decoder = io.IncrementalNewlineDecoder(None, translate=False), self._decoder()
        for block in self._blocks:
            if self._is_open and (found := _NOT_ASCII.search(block)):
                block, sample = self._read_sample(block, found.start())
                self.encoding, self._is_open = _verdict(sample) or self.encoding, False
                decoder = self._decoder()
            yield line_ends.decode(decoder.decode(block))
        yield line_ends.decode(decoder.decode(b"", final=True), final=True)

    def _decoder(self) -> codecs.IncrementalDecoder:
        return codecs.getincrementaldecoder(self.encoding)("jax_ops.mark")

    def _read_sample(self, block: bytes, first: int) -> tuple[bytes, bytes]:
        """The block, with as much more as the sample takes; and the sample, from just before `first` to its line's end.

        One line is enough, and a stray byte further on is then an error at its line, not another verdict on the file.
        """
        start, searched, held = max(0, first - 2), first, bytearray(block)
        while not (cut := _LINE_END.search(held, searched) or _ASCII.search(held, max(searched, first + _BLOCK_BYTES))):
            if len(held) > _MOST_SAMPLE_BYTES or not (more := next(self._blocks, b"")):
                return bytes(held), bytes(held[start:])
            searched = len(held)
            held += more
        code_unit = 4 if b"\0\0" in held[:4] else 2
        return bytes(held), bytes(held[start : max(code_unit, cut.end() - cut.end() % code_unit)])


def _verdict(sample: bytes) -> str | None:
    candidates = _WITHOUT_MARK if b"\0" in sample[:2] else _ENCODINGS
    matches = charset_normalizer.from_bytes(
        sample, threshold=math.inf, cp_isolation=candidates, preemptive_behaviour=False
    )
    # Not `matches.best()`, which on a short sample prefers "Acmeâ„¢" to "Acme™".
    best = min(matches, key=_characters_beyond_ascii, default=None)
    if best and best.encoding == WINDOWS and best.chaos >= _MOST_CHAOS:
        return None if _characters_beyond_ascii(best) >= _LEAST_EVIDENCE else WINDOWS
    return best.encoding if best else None


def _characters_beyond_ascii(match: charset_normalizer.CharsetMatch) -> int:
    return len(str(match)) - len(str(match).encode("ascii", "ignore").replace(b"\0", b""))
