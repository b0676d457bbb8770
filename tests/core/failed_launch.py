"""Has CUDA refuse one call's launches, and prints what that call and the next ones give. test_gpus.py runs it."""

import os

import jax
import numpy as np

import jax_ops
from jax_ops import _extension


@jax.jit
def norms(x, weight):
    for _ in range(8):  # enough for XLA to record a CUDA graph
        x = jax_ops.bert_add_norm(x, x, weight, weight, implementation="kernel")
    return x


def outcome(x, weight, expected):
    try:
        return "right" if (np.array(norms(x, weight)) == expected).all() else "wrong"
    except Exception:
        return "error"


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    weight = jax.device_put(rng.standard_normal(64, np.float32))
    hosts = [rng.standard_normal((4, 64), np.float32) for _ in range(2)]
    expected = [np.array(norms(x, weight)) for x in hosts]
    # XLA records again only for buffers that it has not seen, and only then does a handler run.
    first, second, fresh = jax.device_put([*hosts, hosts[1]])
    print(outcome(first, weight, expected[0]))
    _extension.spoil_launches(True)
    print(outcome(fresh, weight, expected[1]))
    _extension.spoil_launches(False)
    print(*(outcome(fresh, weight, expected[1]) for _ in range(3)), flush=True)
    os._exit(0)  # JAX cannot shut down a GPU that is halted
