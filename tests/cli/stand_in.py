"""The command with a trivial model, for the tests of its input and output: `python -m tests.cli.stand_in ...`."""

import contextlib
import itertools
import os
import sys
import threading
from unittest import mock

import jax
import numpy as np

from jax_ops.cli import command, loading


class Lengths:
    """Embeds a text as its length and a third of that, reading a batch ahead as the real models do."""

    def __init__(self, size=2):
        self._size = size

    def embed(self, texts, **keywords):
        return np.float32(list(self.stream("embed", texts))).reshape(-1, self._size)

    def stream(self, task, records, **keywords):
        records = iter(records)
        while batch := list(itertools.islice(records, 64)):
            if "endless" in batch:
                work = jax.jit(lambda x: jax.lax.while_loop(lambda x: x[0, 0] > 0, lambda x: x @ x, x))(np.eye(500))
                print("at work", flush=True)
                work.block_until_ready()
            for text in batch:
                vector = np.zeros(self._size, np.float32)
                vector[:2] = len(text), np.nan if text == "overflow" else len(text) / 3
                yield vector


@contextlib.contextmanager
def piped(content):
    """Makes standard input a pipe with these bytes."""
    reader, writer = os.pipe()

    def write():
        with contextlib.suppress(BrokenPipeError), open(writer, "wb") as file:
            file.write(content)

    threading.Thread(target=write, daemon=True).start()
    with open(reader) as file, mock.patch.object(sys, "stdin", file):
        yield


if __name__ == "__main__":
    loading.load_model = lambda options: Lengths()
    command()
