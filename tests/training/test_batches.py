import numpy as np
import pytest

from jax_ops.models import PackedBatches


@pytest.mark.parametrize("seed", range(20))
def test_each_epoch_has_each_example_whole_and_once_in_batches_of_one_shape(seed):
    rng = np.random.default_rng(seed)
    count, width, longest = 40, int(rng.integers(1, 4)), rng.integers(3, 99)
    columns = [[rng.integers(99, size=rng.integers(longest)) for _ in range(count)] for _ in range(width)]
    sequences, budget = [ids for column in columns for ids in column], int(rng.integers(1, 500))
    batches = PackedBatches(*columns, batch_tokens=budget, num_devices=int(rng.integers(1, 9)), epochs=2, seed=seed)
    budget = max(budget, *(sum(map(len, example)) for example in zip(*columns, strict=True)))

    shapes, order = [], []
    for ids, index in batches:
        shapes.append((ids.values.shape, ids.offsets.shape, ids.max_len, index.shape))
        assert ids.offsets[:, -1].sum() <= budget and ids.values.shape[1] % 128 == 0
        for (device, slot), i in np.ndenumerate(index):
            dealt = ids.values[device, slice(*ids.offsets[device, slot : slot + 2])]
            assert dealt.tolist() == (sequences[i].tolist() if i >= 0 else [])
        examples, parts = np.unique(index[index >= 0] % count, return_counts=True)
        assert (parts == width).all()
        order += examples.tolist()
    assert len(shapes) == len(batches) and len(set(shapes)) == 1
    assert sorted(order[:count]) == sorted(order[count:]) == list(range(count))


def test_the_order_follows_the_seed_and_differs_between_epochs():
    def order(seed):
        return [index.item() for _, index in PackedBatches([[7]] * 20, batch_tokens=1, epochs=2, seed=seed)]

    assert order(0) == order(0) != order(1)
    assert order(0)[:20] != order(0)[20:]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ([[[1]], [[1], [2]]], {}, r"one length, from 1 on, got \[1, 2\]"),
        ([[]], {}, r"got \[0\]"),
        ([["a text"]], {}, r"sequences\[0\] must be a list of ids"),
        ([[[1]]], {"epochs": 0}, "epochs"),
        ([[[1]]], {"num_devices": 0}, "num_devices"),
    ],
)
def test_bad_input_is_named(columns, options, message):
    with pytest.raises(ValueError, match=message):
        PackedBatches(*columns, batch_tokens=8, **options)
