"""The command with a trivial model, for the tests of its input and output: `python -m tests.cli.stand_in ...`."""

import itertools
import sys

import numpy as np

from jax_ops.cli import loading, main


class Lengths:
    """Embeds a text as its length and a third of that, reading a batch ahead as the real models do."""

    def describe(self):
        return {"embedding_size": 2}

    def stream(self, task, records, **keywords):
        while batch := list(itertools.islice(records, 64)):
            yield from (np.float32([len(text), np.nan if text == "overflow" else len(text) / 3]) for text in batch)


if __name__ == "__main__":
    loading.load_model = lambda options: Lengths()
    sys.exit(main())
