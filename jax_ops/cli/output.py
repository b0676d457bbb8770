"""Writes results: JSON Lines or a NumPy array, to standard output or to a file that appears whole or not at all."""

import contextlib
import errno
import fcntl
import functools
import json
import os
import re
import shutil
import stat
import sys
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import BinaryIO, TextIO

import numpy as np

_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # JSON allows them, and readers split there
# What a reader would take a file of that name for.
_OTHER_FORMATS = re.compile(
    r"\.(csv|tsv|npz|parquet|arrow|feather|h5|pkl|pt|safetensors|xlsx|gz|bz2|xz|zst|zip)$", re.I
)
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


def writes_npy(path: str | None) -> bool:
    """Otherwise the output is JSON Lines, with a warning where its name says something else."""
    if found := _OTHER_FORMATS.search(path or ""):
        warnings.warn(f"{path}: the output is plain JSON Lines, not {found[0]}; .jsonl says so", stacklevel=1)
    return (path or "").lower().endswith(".npy")


@contextlib.contextmanager
def open_output(path: str | None, *, rewinds: bool = False) -> Iterator[BinaryIO]:
    """`rewinds` says that the writer goes back to the start, which only a file of its own allows."""
    if path is None or path == "-":
        yield sys.stdout.buffer
        return
    is_standard_output, descriptor = is_same_file(path, sys.stdout), _descriptor(path)
    is_device = os.path.exists(path) and not os.path.isfile(path)  # or a pipe: it cannot be replaced
    if rewinds and not _can_rewind(path, sys.stdout.fileno() if is_standard_output else descriptor):
        raise ValueError(f"{path}: a .npy starts with its number of rows, so it cannot go to a pipe or be appended")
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


def write_json_lines(file: BinaryIO, rows: Iterable[Mapping[str, object]]) -> None:
    for row in rows:
        line = ", ".join(f'"{name}": {_to_json(value)}' for name, value in row.items())
        file.write(f"{{{line}}}\n".encode(errors="backslashreplace"))  # for half a surrogate pair, that is JSON too
        file.flush()  # the next result may be long in coming


def _to_json(value: object) -> str:
    if isinstance(value, np.ndarray):
        return _vector_format(len(value)) % tuple(value.tolist())
    text = json.dumps(value, ensure_ascii=False, default=lambda number: float(str(number)))
    return text if text.isascii() else text.translate(_LINE_BREAKS)


@functools.cache
def _vector_format(size: int) -> str:
    return f"[{', '.join(['%.9g'] * size)}]"  # nine digits give the same float32 back


def write_npy(file: BinaryIO, vectors: Iterable[np.ndarray], size: int) -> None:
    def write_header(count: int) -> None:  # NumPy leaves room in it for the count to grow
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (count, size)})

    write_header(0)
    count = 0
    for vector in vectors:
        file.write(np.asarray(vector, "<f4").tobytes())
        count += 1
    file.seek(0)
    write_header(count)
