"""Tells gzip and Parquet by their first bytes, which a pipe gives only once, and unpacks gzip."""

import gzip
import zlib

from jax_ops.cli.decoding import Stream

_GZIP = b"\x1f\x8b"
_PARQUET = b"PAR1\x15"  # with the first byte of a header, because a text may start with the four letters


class Peeked:
    """A stream whose first bytes have been looked at, and are still to be read."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._head, self._has_ended = stream, b"", False
        while not self._has_ended and self._is_undecided():
            more = stream.read(len(_PARQUET) if self._head else 1 << 16)
            self._head, self._has_ended = self._head + more, not more
        self.is_gzip, self.is_parquet = self._head.startswith(_GZIP), self._head.startswith(_PARQUET)

    def read(self, size: int, /) -> bytes:
        if not self._head and not self._has_ended:  # a terminal tells of its end only once
            return self._stream.read(size)
        block, self._head = self._head[:size], self._head[size:]
        return block

    def _is_undecided(self) -> bool:
        return any(mark.startswith(self._head) and mark != self._head for mark in (_GZIP, _PARQUET))


class Unpacked:
    """The content of a gzip stream, or of several that were joined."""

    def __init__(self, stream: Stream, name: str) -> None:
        self._file, self._name = gzip.GzipFile(fileobj=stream, mode="rb"), name  # type: ignore[call-overload]

    def read(self, size: int, /) -> bytes:
        try:
            return bytes(self._file.read1(size))
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{self._name}: the gzip data is cut short or damaged ({error})") from None
