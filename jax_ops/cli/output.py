"""Opens the output: standard output, or a file that appears whole or not at all."""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import stat
import sys
import uuid
from collections.abc import Iterator
from typing import BinaryIO, TextIO

_CANNOT_REWIND = "a .npy starts with its number of rows, so it cannot go to a pipe or be appended"
_MOST_LINKS = 40
_DESCRIPTOR = re.compile(rf"/(?:dev|proc/{os.getpid()}(?:/task/\d+)?)/fd/(\d+)")


def is_same_file(path: str, stream: BinaryIO | TextIO) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.fstat(stream.fileno()))
    except OSError:
        return False


def feeds_back(output: BinaryIO, input: BinaryIO) -> bool:
    """Whether what is written would be read again. A terminal or a socket may well be both."""
    try:
        written, read = os.fstat(output.fileno()), os.fstat(input.fileno())
    except OSError:
        return False
    return os.path.samestat(written, read) and (stat.S_ISREG(read.st_mode) or stat.S_ISFIFO(read.st_mode))


@contextlib.contextmanager
def open_output(path: str | None, *, rewinds: bool = False) -> Iterator[BinaryIO]:
    """`rewinds` says that the writer goes back to the start, which only a file of its own allows."""
    if path is None or path == "-":
        if rewinds and not _can_rewind("/dev/stdout", 1):
            raise ValueError(f"standard output: {_CANNOT_REWIND}")
        yield sys.stdout.buffer
        return
    is_standard_output, descriptor = is_same_file(path, sys.stdout), _descriptor(path)
    is_device = os.path.exists(path) and not os.path.isfile(path)  # or a pipe: it cannot be replaced
    if rewinds and not _can_rewind(path, sys.stdout.fileno() if is_standard_output else descriptor):
        raise ValueError(f"{path}: {_CANNOT_REWIND}")
    try:
        if is_standard_output:
            yield sys.stdout.buffer
        elif descriptor is not None:  # opening its name anew would lose its place, and empty a file
            with open(descriptor, "wb", closefd=False) as file:
                yield file
        else:
            with open(path, "wb") if is_device or not os.path.basename(path) else _replacing(path) as file:
                yield file
    except OSError as error:
        error.filename = error.filename or path
        raise


def _descriptor(path: str) -> int | None:
    """The number of the open file that a name such as /dev/fd/3 or /dev/stderr stands for."""
    for _ in range(_MOST_LINKS):
        folder, name = os.path.split(path)
        path = os.path.join(os.path.realpath(folder), name)
        if found := _DESCRIPTOR.fullmatch(path):
            return int(found[1])
        if not os.path.islink(path):
            break
        path = os.path.join(os.path.dirname(path), os.readlink(path))
    return None


def _can_rewind(path: str, descriptor: int | None) -> bool:
    """Without opening it, which for a FIFO would wait for a reader."""
    if not os.path.exists(path):
        return True
    mode = os.stat(path).st_mode
    is_appended = descriptor is not None and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND
    return not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or is_appended)


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[BinaryIO]:
    target = os.path.realpath(path)
    draft = os.path.join(os.path.dirname(target), f".jax-ops-{uuid.uuid4().hex}.part")
    try:
        if os.path.exists(target) and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        with open(draft, "xb") as file:
            if os.path.exists(target):
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        if error.filename == draft:
            error.filename = path
        raise
    finally:
        with contextlib.suppress(OSError):
            os.remove(draft)
