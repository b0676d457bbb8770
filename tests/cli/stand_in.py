"""The command with a trivial model, for the tests of its input and output: `python -m tests.cli.stand_in ...`."""

import itertools

import jax
import numpy as np

from jax_ops.cli import command, loading


class Lengths:
    """Embeds a text as its length and a third of that, reading a batch ahead as the real models do."""

    def describe(self):
        return {"embedding_size": 2}

    def stream(self, task, records, **keywords):
        records = iter(records)
        while batch := list(itertools.islice(records, 64)):
            if "endless" in batch:
                work = jax.jit(lambda x: jax.lax.while_loop(lambda x: x[0, 0] > 0, lambda x: x @ x, x))(np.eye(500))
                print("at work", flush=True)
                work.block_until_ready()
            yield from (np.float32([len(text), np.nan if text == "overflow" else len(text) / 3]) for text in batch)


if __name__ == "__main__":
    loading.load_model = lambda options: Lengths()
    command()
