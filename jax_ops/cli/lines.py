"""The input as numbered lines, in bounded memory."""

import io
import itertools
import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from jax_ops.cli.decoding import UNDECODED, WINDOWS, Stream, Text
from jax_ops.cli.fields import InputError

MAX_RECORD_BYTES = 16 << 20
TOO_LARGE = "the record is larger than 16 MB"
BYTE_ORDER_MARK = "\ufeff"

_MOST_HEAD_CHARACTERS = 1 << 16
_TELLING_LINE = re.compile(r"[^\s\[{\ufeff][\s\[{]*[\r\n]")  # one that ends, and is more than JSON's opening brackets


class Line(NamedTuple):
    number: int  # from 1
    text: str  # with its end
    fault: InputError | None


def byte_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def is_too_large(record: str) -> bool:
    return 4 * len(record) > MAX_RECORD_BYTES and byte_size(record.rstrip("\r\n")) > MAX_RECORD_BYTES


class Lines:
    """The lines of a binary stream.

    Attributes:
        head: The start of the text, from which to tell the format.
        blocks: All of the text, unchecked, for a reader that does not go by lines.
        blank_rows: How many a reader has skipped so far, where a record might have stood.
    """

    def __init__(self, stream: Stream, name: str, encoding: str | None = None) -> None:
        self.name, self._text, self._is_chosen = name, Text(stream, encoding), bool(encoding)
        self._has_warned, self._undecided_line, self.blank_rows = False, 0, 0
        head, blocks = "", iter(self._text)
        for block in blocks:
            head += block
            if len(head) >= _MOST_HEAD_CHARACTERS or _TELLING_LINE.search(head):
                break
        self.head = head.lstrip(BYTE_ORDER_MARK)
        self.blocks = itertools.chain([self.head], blocks)

    def error(self, line: int, reason: str) -> InputError:
        return InputError(self.name, line, reason)

    def warn(self, line: int, reason: str) -> None:
        warnings.warn(str(self.error(line, reason)), stacklevel=1)

    def numbered(self, newline: str = "") -> Iterator[Line]:
        """`newline` is as in `open`. A line that is too large is given as soon as that shows, with no text."""
        number, line, ends = 1, "", newline or ("\n", "\r")
        fault, is_given = None, False
        for block in self.blocks:
            for piece in io.StringIO(block, newline):
                if not is_given:
                    fault = fault or self.fault(number, piece)
                    line += piece
                    if is_given := is_too_large(line):
                        yield Line(number, "", fault or self.error(number, TOO_LARGE))
                if piece.endswith(ends):
                    if not is_given:
                        yield Line(number, line.lstrip(BYTE_ORDER_MARK), fault)  # files that were joined have one each
                    number, line, fault, is_given = number + 1, "", None, False
        if line and not is_given:
            yield Line(number, line.lstrip(BYTE_ORDER_MARK), fault)

    def fault(self, number: int, text: str) -> InputError | None:
        """Why `text`, which is from the line `number`, was no text in the input. Raises what condemns all of it."""
        if "\0" in text:
            if number == 1:
                raise self.error(number, "has a NUL byte, so this is no text file; unpack it, or export it as CSV")
            return self.error(number, "has a NUL byte, which is no text")
        if text.isascii():
            return None
        encoding = self._text.encoding
        if UNDECODED in text:
            is_unknown = encoding == "ascii" and not self._is_chosen
            what = "neither UTF-8 nor Windows-1252" if is_unknown else f"not valid {encoding.replace('_', '-')}"
            reason = f"is {what}; mend it, or name the file's encoding with --encoding"
            if is_unknown and self._undecided_line not in (0, number):  # with no encoding, good lines would go too
                raise self.error(self._undecided_line, reason)
            self._undecided_line = number
            return self.error(number, reason)
        if encoding == WINDOWS and not self._is_chosen and not self._has_warned:
            self._has_warned = True
            self.warn(number, "is not UTF-8, so the file is read as Windows-1252; --encoding names another")
        return None
