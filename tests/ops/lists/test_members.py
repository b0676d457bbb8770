"""What the contract's table cannot say about the list ops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops
from tests.ops.cases import lists
from tests.ops.spec import Args, Draw
from tests.ops.test_contract import assert_close, bound, oracle

SPECS = {spec.name: spec for spec in lists.SPECS}


def random_call(name, d, count, largest):
    sizes = d.rng.integers(1, largest, (count, 4)).tolist()
    each = lambda shape_of: [d.floats(*shape_of(*member)) for member in sizes]
    match name:
        case "split_batch":
            return Args(d.floats(largest, count))
        case "cat_batch":
            return Args(each(lambda *_: (largest, 1)))
        case "cat_direct_batch":
            lengths = np.int32([c - 1 for _, _, c, _ in sizes])
            return Args(each(lambda a, b, c, _: (a, b + c)), each(lambda a, b, *_: (a, b)), lengths)
        case "mul_batch" | "softmax_batch":
            return Args(each(lambda a, b, *_: (a, b)), *[0.7] * (name == "mul_batch"))
        case "matmul_batch":
            return Args(each(lambda n, m, *_: (n, m)), each(lambda _, m, k, __: (m, k)))
        case "matmul_transb_batch":
            return Args(each(lambda n, m, *_: (n, m)), each(lambda _, m, k, __: (k, m)))
    qs, ks = each(lambda lq, _, size, __: (2, lq, size)), each(lambda _, lk, size, __: (1, lk, size))
    masks = [d.ints(3, lq, lk) == 0 if lq % 2 else None for lq, lk, *_ in sizes]
    return Args(qs, ks, each(lambda _, lk, __, size: (1, lk, size)), masks, group=2)


@pytest.mark.parametrize("count, largest, dtype", [(1, 100, "float16"), (20, 128, "float32"), (1000, 12, "bfloat16")])
@pytest.mark.parametrize("name", SPECS)
def test_random_members_take_one_handler_call(name, count, largest, dtype):
    spec, args = SPECS[name], random_call(name, Draw(dtype, name), count, largest)
    lowered = jax.jit(bound(spec, args, "kernel")).lower(*args.arrays)
    assert lowered.as_text().count("custom_call @jax_ops") == 1
    tolerance = spec.tolerance if dtype == "float32" else float(jnp.finfo(dtype).eps)
    results, expected = lowered.compile()(*args.arrays), oracle(spec, args, args.arrays)
    if name == "attention_batch" and dtype != "float32":
        # Weights are rounded, as in the twin, so the error follows the values and not a result in which they cancel.
        for result, wanted, values in zip(results, expected, args.arrays[2 * count : 3 * count], strict=True):
            np.testing.assert_allclose(np.float64(result), wanted, rtol=0, atol=tolerance * float(abs(values).max()))
    else:
        assert_close(results, expected, tolerance)


@pytest.mark.parametrize("implementation", [None, "kernel", "reference"])
def test_empty_lists(implementation):
    how = {"implementation": implementation}
    assert jax_ops.split_batch(jnp.zeros((3, 0)), **how) == []
    assert jax_ops.mul_batch([], **how) == jax_ops.softmax_batch([], **how) == []
    assert jax_ops.matmul_batch([], [], **how) == jax_ops.attention_batch([], [], [], **how) == []
    buffers, lengths = jax_ops.cat_direct_batch([], [], [], **how)
    assert buffers == [] and lengths.shape == (0,)


@pytest.mark.parametrize("implementation", ["kernel", "reference"])
def test_write_past_capacity_keeps_what_fits(implementation):
    write = jax.jit(lambda *args: jax_ops.cat_direct_batch(*args, implementation=implementation))
    buffers, lengths = write([jnp.zeros((2, 3), int)] * 3, [jnp.array([[1, 2], [3, 4]])] * 3, np.int64([2, -1, 9]))
    np.testing.assert_array_equal(buffers, [[[0, 0, 1], [0, 0, 3]], np.zeros((2, 3)), np.zeros((2, 3))])
    np.testing.assert_array_equal(lengths, [4, 1, 11])


def test_donated_buffers_are_written_in_place():
    buffers, news = [jnp.zeros((2, size, 8)) for size in (500, 900)], [jnp.ones((2, 1, 8))] * 2
    write = jax.jit(lambda *args: jax_ops.cat_direct_batch(*args, axis=1), donate_argnums=0)
    memory = write.lower(buffers, news, jnp.array([3, 7])).compile().memory_analysis()
    assert memory.alias_size_in_bytes == sum(x.nbytes for x in buffers)
    assert memory.temp_size_in_bytes < buffers[0].nbytes


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_heads_stay_sharded(kind):
    def layer(xs):
        scores = jax_ops.softmax_batch(jax_ops.mul_batch(jax_ops.matmul_transb_batch(xs, xs), 0.5))
        return jax_ops.attention_batch(jax_ops.matmul_batch(scores, xs), xs, xs)

    xs = lists.arrays(Draw("float32", "sharded"), (4, 3, 8), (8, 5, 8))
    heads = NamedSharding(jax.make_mesh((4,), ("heads",), (kind,)), P("heads"))
    compiled = jax.jit(layer).lower(sharded := jax.device_put(xs, heads)).compile()
    assert "all-gather" not in compiled.as_text()
    assert_close(compiled(sharded), jax.jit(layer)(xs), 1e-6)


@pytest.mark.gpu
def test_member_of_more_than_2_to_the_31_elements():
    def last_rows(row):
        xs = jax_ops.mul_batch([jnp.tile(row, (2**21 + 3, 1))], 2, implementation="kernel")
        return jax_ops.softmax_batch(xs, implementation="kernel")[0][-2:]

    row = Draw("bfloat16", "large").floats(1024)
    assert_close([jax.jit(last_rows)(row)], [lists.softmax(2 * np.float64([row, row]), -1)], 2**-7)
