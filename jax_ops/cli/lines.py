"""Bytes to numbered lines, in bounded memory."""

import codecs
import io
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

MAX_RECORD_BYTES = 16 << 20
TOO_LARGE = "the record is larger than 16 MB"

_HEAD_BYTES = 1 << 16
_UNDECODED = re.compile("[\udc80-\udcff]")
# Western text has a letter with an accent here and there. Whole words of them are Cyrillic, Greek or Chinese.
_ANOTHER_SCRIPT = re.compile(rb"(?!(.)\1\1)[\xa1-\xff]{4}|(?:[\x81-\x83][\x40-\xfc]){3}")


class InputError(ValueError):
    def __init__(self, name: str, line: int, reason: str) -> None:
        super().__init__(f"{name}, line {line}: {reason}")


def byte_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


class Lines:
    """The lines of a binary stream. `head` is its start as text, from which to tell the format."""

    def __init__(self, stream: Any, name: str, encoding: str | None = None) -> None:
        # A second buffer, because the first one's `peek` gives only what a pipe happens to hold.
        self._stream = stream if stream.isatty() else io.BufferedReader(stream, _HEAD_BYTES)
        head = self._stream.peek(_HEAD_BYTES)
        self.name, self._encoding = name, encoding or json.detect_encoding(head)
        self._may_fall_back = not encoding and self._encoding == "utf-8"
        self._first_line_in: dict[str, int] = {}
        try:
            self.head = head.decode(self._encoding, "ignore").lstrip("\ufeff")
            codecs.lookup(self._encoding)
        except LookupError:
            raise ValueError(f"--encoding: no text encoding is called {encoding!r}") from None

    def error(self, line: int, reason: str) -> InputError:
        return InputError(self.name, line, reason)

    def warn(self, line: int, reason: str) -> None:
        warnings.warn(str(self.error(line, reason)), stacklevel=1)

    def numbered(self, newline: str = "") -> Iterator[tuple[int, str]]:
        """Each line, from 1, with its end. `newline` is as in `open`."""
        text = io.TextIOWrapper(self._stream, self._encoding, _MARK_UNDECODED, newline)
        number = 0
        while line := text.readline(MAX_RECORD_BYTES + 3):
            number += 1
            if "\0" in line:
                raise self.error(number, "has a NUL byte, so this is no text file; unpack it, or export it as CSV")
            if 4 * len(line) > MAX_RECORD_BYTES and byte_size(line.rstrip("\r\n")) > MAX_RECORD_BYTES:
                raise self.error(number, TOO_LARGE)
            yield number, line if line.isascii() else self._decoded(number, line).lstrip("\ufeff")

    def _decoded(self, number: int, line: str) -> str:
        is_valid = not _UNDECODED.search(line)
        if not self._may_fall_back:
            if not is_valid:
                raise self.error(number, f"is not valid {self._encoding}; name the file's encoding with --encoding")
            return line
        self._first_line_in.setdefault("utf-8" if is_valid else "other", number)
        if not is_valid and not _UNDECODED.sub("", line).isascii():
            self._first_line_in.setdefault("utf-8", number)
        if len(self._first_line_in) > 1:
            valid, other = self._first_line_in["utf-8"], self._first_line_in["other"]
            raise self.error(other, f"is not valid UTF-8, though line {valid} has UTF-8; mend it, or give --encoding")
        if is_valid:
            return line
        raw = line.encode(errors="surrogateescape")
        line = raw.decode("cp1252", "replace")
        if "\ufffd" in line or _ANOTHER_SCRIPT.search(raw):
            raise self.error(number, "is neither UTF-8 nor Windows-1252; name the file's encoding with --encoding")
        if self._first_line_in["other"] == number:
            self.warn(number, "is not UTF-8, so the file is read as Windows-1252; --encoding names another")
        return line


def _mark_undecoded(error: Any) -> tuple[str, int]:
    """Like "surrogateescape", but never fails, so that a fault is reported with its line and not with its block."""
    return "".join(chr(0xDC80 | byte) for byte in error.object[error.start : error.end]), error.end


_MARK_UNDECODED = "jax_ops.mark_undecoded"
codecs.register_error(_MARK_UNDECODED, _mark_undecoded)
