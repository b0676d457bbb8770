"""Long lists of arrays cost linear work. XLA compiles an instruction in time that is quadratic in its operands."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops
from jax_ops import Ragged
from tests.ops.spec import offsets

COUNT = 200
MOST_OPERANDS = 100
LENGTHS = np.random.default_rng(0).integers(4, size=COUNT).tolist()
VALUES = np.arange(4 * sum(LENGTHS), dtype=np.float32).reshape(-1, 4)
MEMBERS = np.split(VALUES, offsets(LENGTHS)[1:-1])


@pytest.fixture(autouse=True)
def on_cpu():
    """None of this needs a kernel, and the CPU compiles fastest."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def run_narrow(function, *args):
    """The results, from a compiled program in which no concatenation has many operands."""
    compiled = jax.jit(function).lower(*args).compile()
    operand_lists = re.findall(r" concatenate\((.*?)\), dimensions", compiled.as_text())
    assert 1 < max(operands.count("%") for operands in operand_lists) <= MOST_OPERANDS
    return compiled(*args)


@pytest.mark.parametrize("count", [COUNT, 3000])
def test_concrete_arrays_are_packed_by_a_few_small_programs(caplog, count):
    arrays = [np.full((1 + i % 2, 3), i, np.int16) for i in range(count)]
    on_device = jax.device_put(arrays)
    with jax.log_compiles():
        x = Ragged.from_list(on_device)
    programs = [message for message in caplog.messages if message.startswith("Compiling")]
    assert 0 < len(programs) < 20
    assert max(program.count("int16[") for program in programs) in range(2, MOST_OPERANDS)
    np.testing.assert_array_equal(x.values, np.concatenate(arrays), strict=True)


def test_tracers_are_packed_a_few_at_a_time():
    x = run_narrow(lambda members: Ragged.from_list(members, len(VALUES) + 2), MEMBERS)
    np.testing.assert_array_equal(x.values, np.pad(VALUES, [(0, 2), (0, 0)]))
    np.testing.assert_array_equal(x.offsets, offsets(LENGTHS))


def test_packing_has_a_gradient_and_maps():
    pack = lambda members: Ragged.from_list(members).values
    gradients = jax.jit(jax.grad(lambda members: (pack(members) * VALUES).sum()))(MEMBERS)
    jax.tree.map(np.testing.assert_array_equal, gradients, MEMBERS)
    pairs = [np.stack([member, -member]) for member in MEMBERS]
    np.testing.assert_array_equal(jax.jit(jax.vmap(pack))(pairs), [VALUES, -VALUES])


def test_packing_promotes_the_list_as_a_whole():
    """By way of bfloat16, its neighbour's type, 257 would become 256."""
    members = [jnp.int32([257]), *[jnp.ones(1, jnp.bfloat16)] * COUNT, np.float32([0.1])]
    np.testing.assert_array_equal(Ragged.from_list(members).values, np.float32([257, *[1] * COUNT, 0.1]), strict=True)


@pytest.mark.parametrize("place", ["anywhere", "one device", AxisType.Auto, AxisType.Explicit], ids=str)
def test_packing_keeps_the_devices(place):
    devices = jax.devices("cpu")
    if isinstance(place, AxisType):
        target = NamedSharding(jax.make_mesh((2,), ("x",), (place,), devices=devices[:2]), P(None, "x"))
    else:
        target = devices[-1] if place == "one device" else None
    member = jax.device_put(np.ones((1, 4), np.float32), target)
    few, many = (Ragged.from_list([member] * count).values for count in (2, COUNT))
    assert many.committed == member.committed and many.devices() == member.devices()
    assert many.sharding.is_equivalent_to(few.sharding, 2)


def test_gradient_of_unpacking_is_linear_in_size():
    unpack = lambda values: Ragged(values, offsets(LENGTHS), 3).to_list()
    values = np.concatenate([VALUES, np.full((2, 4), np.nan, np.float32)])

    def both_ways(values, cotangents):
        members, pull_back = jax.vjp(unpack, values)
        return members, pull_back(cotangents)[0]

    shapes = re.findall(r"f32\[([\d,]+)\] =", str(jax.make_jaxpr(both_ways)(values, MEMBERS)))
    assert 0 < sum(math.prod(map(int, shape.split(","))) for shape in shapes) < 20 * values.size
    members, gradient = run_narrow(both_ways, values, MEMBERS)
    jax.tree.map(np.testing.assert_array_equal, members, MEMBERS)
    np.testing.assert_array_equal(gradient, np.nan_to_num(values))


def test_twins_of_the_list_ops_join_a_few_at_a_time():
    x = np.arange(3 * COUNT, dtype=np.float32).reshape(3, COUNT)
    columns = np.split(x, COUNT, axis=1)
    np.testing.assert_array_equal(run_narrow(jax_ops.ref_cat_batch, columns), x)
    pull_back = lambda x, cotangents: jax.vjp(jax_ops.ref_split_batch, x)[1](cotangents)[0]
    np.testing.assert_array_equal(run_narrow(pull_back, x, columns), x)


def test_prompts_are_stacked_a_few_at_a_time():
    prompts = [np.full((1 + i % 2, 4), i, np.float32) for i in range(COUNT)]
    table, ids = np.zeros((1, 4), np.float32), np.ones((COUNT, 1), np.int32)
    embed = lambda prompts: jax_ops.gpt_embedding(table, None, ids, prompt_embedding=prompts, prompt_id_start=1)[0]
    np.testing.assert_array_equal(run_narrow(embed, prompts), [prompt[:1] for prompt in prompts])
