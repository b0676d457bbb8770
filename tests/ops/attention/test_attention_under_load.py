"""Attention with so much work that every block refills its buffers while its other warps keep the memory busy.

A race between a load and a refill shows only then: not on small inputs, and not under the sanitizer.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.ops.attention.attention_problem import Problem
from tests.ops.attention.test_attention_variants import EVERYTHING
from tests.ops.spec import Draw

LENGTHS = [1100, 65]
ROWS = sum(LENGTHS)
PACKED = ("out", "lse", "q", "k", "v")
CALLS = 8

# The atomic sums of a bias's gradient hold up the other loads the most.
KINDS = {"plain": {}, "bias": {"radius": 128, "causal": True}, "everything": EVERYTHING}
ON_A_GPU = [pytest.param(size, kind, 64, marks=pytest.mark.gpu) for size in (32, 64, 128, 256) for kind in KINDS]


def repeated(problem, copies):
    """The same sequences many times over, so that the oracle of one copy serves for all."""
    repeat = lambda x: np.concatenate([x[:ROWS]] * copies + [x[ROWS:]])
    return dataclasses.replace(
        problem,
        floats={name: repeat(x) if name in PACKED else x for name, x in problem.floats.items()},
        lengths_q=LENGTHS * copies,
        lengths_k=LENGTHS * copies,
        d_out=repeat(problem.d_out),
        d_lse=None if problem.d_lse is None else repeat(problem.d_lse),
    )


def folded(results, copies, extreme):
    """Results for one copy: each element is the `extreme` of its copies, and a table's gradient is their mean."""
    fold = lambda x: jnp.concatenate([extreme(jnp.stack(jnp.split(x[: copies * ROWS], copies)), 0), x[copies * ROWS :]])
    return {name: fold(x) if name in PACKED else x / copies for name, x in results.items()}


@pytest.mark.parametrize("size, kind, copies", [(32, "everything", 2), *ON_A_GPU])
def test_every_copy_is_right_on_every_call(size, kind, copies):
    one = Problem.draw(Draw("bfloat16", f"load {size} {kind}"), LENGTHS, LENGTHS, 4, 1, size, **KINDS[kind])
    many = repeated(one, copies)
    operands = jax.device_put((many.floats, many.d_out, many.d_lse))
    compiled = jax.jit(many.differentiate).lower(*operands).compile()
    assert "jax_ops_varlen_attention_backward" in compiled.as_text()

    results = compiled(*operands)
    for _ in range(CALLS):
        assert [name for name, x in compiled(*operands).items() if not jnp.array_equal(x, results[name])] == []
    for extreme in (jnp.min, jnp.max):
        one.assert_right(folded(results, copies, extreme))
