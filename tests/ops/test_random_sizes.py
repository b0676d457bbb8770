"""The shared loops at seeded random sizes, against the oracles: widths decide how rows are cut and vectorised."""

import jax
import numpy as np
import pytest

from tests.ops.cases import gpt_contexts, gpt_embedding, gpt_layout, gpt_masks, ragged_arithmetic
from tests.ops.spec import FLOATS, Args, Draw
from tests.ops.test_contract import assert_close, bound, oracle
from tests.ops.test_rules import PUBLIC


def size(d, largest):
    """Small sizes as often as large ones, and aligned ones as often as not."""
    step = int(d.rng.choice([1, 8]))
    return step * int((largest / step) ** d.rng.random())


def lengths(d, longest):
    return d.ints(longest + 1, size(d, 16)).tolist()


def moved_rows(d):
    dtype = d.rng.choice(["bool", "int8", "int16", "int32"])
    return Args(d.ints(100, 5, size(d, 5000)).astype(dtype), d.ints(5, size(d, 40)))


def masks(d):
    length, slots, dtype = size(d, 40), size(d, 3000), d.rng.choice(["bool", "float16", "float32"])
    return Args(d.ints(length + 1, 3), length, d.ints(slots + 1, 3), slots, dtype=np.dtype(dtype))


def caches(d):
    x, length = int(d.rng.choice([1, 4, 8])), size(d, 24)
    sizes = x * size(d, 16), x, length, length + size(d, 16) - 1
    return gpt_contexts.caches(d.ints(4, 5), 3, 2, *sizes, chunked=d.rng.random() < 0.3)(d)


CASES = {
    "uncompact_outputs": moved_rows,
    "uncompact_caches": caches,
    "build_decoder_attention_mask": masks,
    "mask_padding_tokens": lambda d: gpt_masks.ring(size(d, 600), lengths(d, 400), 400, size(d, 9999))(d),
    "gpt_embedding": lambda d: gpt_embedding.tuned(size(d, 2000), size(d, 80), [3, 3])(d),
    "sum_length_dimension": lambda d: gpt_layout.padded(lengths(d, 90), 90, size(d, 600))(d),
    "nested_softmax": lambda d: ragged_arithmetic.corners(lengths(d, width := size(d, 300)), 1, width)(d),
    "batch_offsets": lambda d: Args(d.ints(30, size(d, 5000), 2), size(d, 40)),
    "find_context_dups": lambda d: gpt_contexts.one_token_apart(size(d, 3000), size(d, 100))(d),
}


@pytest.mark.parametrize("name", CASES)
def test_kernel_equals_oracle(name):
    spec = PUBLIC[name]
    cases = [CASES[name](Draw(dtype, f"{name} {dtype} {seed}")) for dtype in FLOATS for seed in range(4)]
    run_all = lambda arrays: [bound(spec, args, "kernel")(*given) for args, given in zip(cases, arrays, strict=True)]
    for args, results in zip(cases, jax.jit(run_all)([args.arrays for args in cases]), strict=True):
        assert_close(results, oracle(spec, args, args.arrays), spec.tolerance)
