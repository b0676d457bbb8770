import numpy as np
import pytest

from jax_ops.models import pack_for_devices


@pytest.mark.parametrize("seed", range(20))
def test_every_sequence_is_dealt_once_and_the_loads_are_even(seed):
    rng = np.random.default_rng(seed)
    sequences = [rng.integers(99, size=length) for length in rng.integers(40, size=rng.integers(30))]
    stack, index = pack_for_devices(sequences, int(rng.integers(1, 6)))
    assert sorted(index[index >= 0]) == list(range(len(sequences)))
    for (device, slot), i in np.ndenumerate(index):
        dealt = stack.values[device, slice(*stack.offsets[device, slot : slot + 2])]
        np.testing.assert_array_equal(dealt, sequences[i] if i >= 0 else [])
    assert np.ptp(stack.offsets[:, -1]) <= stack.max_len == max(map(len, sequences), default=0)


def test_sizes_can_be_fixed():
    stack, index = pack_for_devices([[1] * 9, [2], [3], [4]], 2, capacity=16, max_sequences=2, max_len=12)
    assert (stack.values.shape, stack.max_len) == ((2, 16), 12)
    assert stack.offsets.tolist() == [[0, 9, 10], [0, 1, 2]]
    assert index.tolist() == [[0, 3], [1, 2]]


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ("capacity", "capacity is 1, but these sequences need 2"),
        ("max_len", "max_len is 1"),
        ("max_sequences", "exceed"),
    ],
)
def test_a_size_that_is_too_small_is_named(size, message):
    with pytest.raises(ValueError, match=message):
        pack_for_devices([[1, 2], [3], [4]], 2, **{size: 1})
