"""`Ragged`, the packed batch."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from jax_ops import Ragged


def test_rows_know_their_sequence_and_position():
    x = Ragged.from_list([[7, 8], [], [1, 2, 3], []], capacity=7)
    assert (x.max_len, x.values.dtype) == (3, jnp.int32)
    assert x.values.tolist() == [7, 8, 1, 2, 3, 0, 0]
    assert x.offsets.tolist() == [0, 2, 2, 5, 5]
    for lengths, segments, positions in (f(x) for f in (properties, jax.jit(properties))):
        assert lengths.tolist() == [2, 0, 3, 0]
        assert segments.tolist() == [0, 0, 2, 2, 2, 4, 4]
        assert positions.tolist() == [0, 1, 0, 1, 2, 0, 0]


def properties(x):
    return x.lengths, x.segment_ids, x.position_ids


@pytest.mark.parametrize("seed", range(4))
def test_lists_and_padding_round_trip(seed):
    rng = np.random.default_rng(seed)
    arrays = [rng.standard_normal((length, 3), np.float32) for length in rng.permutation([0, 1, 1, 4, 6])]
    x = Ragged.from_list([jnp.asarray(a) for a in arrays] if seed % 2 else arrays, capacity=15)
    jax.tree.map(np.testing.assert_array_equal, x.to_list(), arrays)
    padded = jax_ops.jagged_to_padded_dense(x.values, x.offsets, x.max_len, np.nan)
    np.testing.assert_array_equal(np.isnan(padded).all(-1), jax_ops.nested_to_mask(x))
    np.testing.assert_array_equal(jax_ops.padded_dense_to_jagged(padded, x.offsets), np.concatenate(arrays))
    np.testing.assert_array_equal(jax_ops.batch_offsets(x.lengths), x.offsets)


def test_a_batch_of_none():
    x = Ragged.from_list([], capacity=2)
    assert (x.to_list(), x.max_len, x.offsets.tolist()) == ([], 0, [0])
    assert [part.tolist() for part in properties(x)] == [[], [0, 0], [0, 0]]


def test_only_max_len_is_static():
    traces = []
    total = jax.jit(lambda x: traces.append(x.max_len) or x.lengths.sum())
    batches = [[1, 2], [3]], [[1], [2, 3]], [[1, 2, 3], []]
    assert [total(Ragged.from_list(batch)) for batch in batches] == [3, 3, 3]
    assert traces == [2, 3]


def test_batches_of_stated_sizes_share_one_program():
    traces = []
    lengths = jax.jit(lambda x: traces.append((x.values.shape, x.max_len)) or x.lengths)
    batches = [[1, 2], [3]], [[1, 2, 3, 4]], [], [[1], [2], [3]]
    results = [lengths(Ragged.from_list(batch, 5, max_len=4, sequences=3)).tolist() for batch in batches]
    assert results == [[2, 1, 0], [4, 0, 0], [0, 0, 0], [1, 1, 1]]
    assert traces == [((5,), 4)]


def test_stacks_map_like_a_loop():
    batches = [Ragged.from_list(batch, 4) for batch in ([[1, 2], [3]], [[], [4, 5]])]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *batches)
    assert jax.vmap(lambda x: x.segment_ids)(stacked).tolist() == [[0, 0, 1, 2], [1, 1, 2, 2]]


@pytest.mark.parametrize(
    "make, error, message",
    [
        (lambda: Ragged.from_list([[1, 2, 3]], 2), ValueError, "capacity is 2, but the arrays have 3 rows"),
        (lambda: Ragged.from_list([[1, 2, 3]], max_len=2), ValueError, "max_len is 2, but the longest array has 3"),
        (lambda: Ragged.from_list([[1], [2]], sequences=1), ValueError, "sequences is 1, but there are 2 arrays"),
        (lambda: Ragged.from_list([[1]], sequences=2.0), TypeError, "sequences must be an integer, got 2.0"),
        (lambda: Ragged.from_list([np.ones((1, 2)), np.ones((1, 3))]), ValueError, r"arrays\[1\] must have rows of"),
        (lambda: Ragged.from_list([1, 2]), ValueError, r"arrays\[0\] must have shape \[length, ...\]"),
        (lambda: Ragged(np.ones(4), [0, 3, 5], 3).to_list(), ValueError, "must lie within the 4 packed rows"),
        (lambda: Ragged(np.ones(4), [0, 3, 2], 3).to_list(), ValueError, "to_list: offsets must not decrease"),
        (lambda: Ragged(np.ones(2), [0.0, 2.0], 2), TypeError, "offsets must be int32 or int64, got float64"),
        (lambda: Ragged(np.ones(2), [[0, 2]], 2), ValueError, r"offsets must have shape \[B\+1\]"),
        (lambda: Ragged(np.ones(2), [0, 2], -1), ValueError, "max_len must be an integer from 0 on"),
        (lambda: jax.jit(lambda n: Ragged(np.ones(2), [0, 2], n))(2), TypeError, "max_len must be static"),
    ],
)
def test_bad_input_names_its_cause(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_pickle_of_format_version_1_opens():
    ragged = pickle.loads((Path(__file__).parents[2] / "fixtures/ragged-version1.pickle").read_bytes())
    assert type(ragged) is Ragged and ragged.max_len == 2
    assert [row.tolist() for row in ragged.to_list()] == [[5, 6], [7]]
