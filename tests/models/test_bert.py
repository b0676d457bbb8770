import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

from jax_ops import Ragged
from jax_ops.models import Bert, pack_for_devices
from jax_ops.models.parts import dropout
from tests.fixtures.encoder_files import ENCODERS, NAMES, expected
from tests.ops.test_contract import EVERY_ROUNDING

close = functools.partial(assert_allclose, atol=2e-5, rtol=0)
call = jax.jit(lambda model, *args, **kwargs: model(*args, **kwargs))

INPUTS = {name: np.int32(values) for name, values in expected("bert")["inputs"].items()}
SEQUENCES = [[7, 8, 9], [], [10, 11, 12, 13, 14], [15]]


@pytest.fixture(scope="module")
def bert():
    return Bert.from_pretrained(ENCODERS / "bert")


@pytest.mark.parametrize("name", NAMES)
def test_each_family_and_head_equals_transformers(name):
    want = expected(name)
    inputs = {key: np.int32(values) for key, values in want["inputs"].items()}
    heads = {"pooled": Bert.pool, "logits": Bert.classify, "token_logits": Bert.token_logits}

    @jax.jit
    def run(model, inputs):
        hidden = model(**inputs)
        return hidden, {key: head(model, hidden) for key, head in heads.items() if key in want}

    real = inputs["attention_mask"] == 1
    garbage = np.where(real, inputs["input_ids"], -7)
    hidden, outputs = jax.device_get(run(Bert.from_pretrained(ENCODERS / name), inputs | {"input_ids": garbage}))
    close(hidden[real], want["hidden"])
    assert not hidden[~real].any()
    for key, got in outputs.items():
        rows = real if key == "token_logits" else real[:, 0]
        close(got[rows], np.array(want[key])[rows])


def test_eager_packed_and_padded_calls_agree(bert):
    want, real = np.array(expected("bert")["hidden"]), INPUTS["attention_mask"][:2] == 1
    close(np.asarray(bert(**{name: values[:2] for name, values in INPUTS.items()}))[real], want[:8])
    ids, types = (Ragged.from_list([INPUTS[key][0, :3], INPUTS[key][1]]) for key in ("input_ids", "token_type_ids"))
    close(bert(ids, token_type_ids=types).values, want[:8])
    with pytest.raises(ValueError, match="token_ids holds 9999, outside"):
        bert(Ragged(np.full(8, 9999), ids.offsets, 5))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_errs_at_most_twice_as_much_as_the_twins(dtype):
    model, want = Bert.from_pretrained(ENCODERS / "bert", dtype=dtype), np.array(expected("bert")["hidden"])

    def error(implementation):
        run = lambda model: model(**INPUTS, implementation=implementation)
        hidden = jax.jit(run, compiler_options=EVERY_ROUNDING)(model)
        assert hidden.dtype == dtype
        return abs(np.asarray(hidden, float)[INPUTS["attention_mask"] == 1] - want).max()

    assert error(None) <= 2 * error("reference") < 0.5


def test_garbage_in_spare_rows_reaches_no_gradient(bert):
    ids = Ragged.from_list(SEQUENCES, 12)
    spare = np.arange(12) >= 9

    @jax.jit
    @jax.grad
    def gradients(model, values, garbage):
        hidden = model(Ragged(values, ids.offsets, 5))
        again = model.run_layers(Ragged(hidden.values + garbage, ids.offsets, 5))
        return (hidden.values * (1 + garbage)).sum() + (again.values * (jnp.arange(64) + garbage)).sum()

    clean = gradients(bert, ids.values, np.zeros((12, 1), "f4"))
    dirty = gradients(bert, np.where(spare, -5, ids.values), np.where(spare, np.nan, 0).astype("f4")[:, None])
    assert np.asarray(clean.layers[0].qkv.weight[...]).any()
    for a, b in zip(jax.tree.leaves(dirty), jax.tree.leaves(clean), strict=True):
        assert_allclose(a, b, rtol=1e-5, atol=1e-5 * abs(np.asarray(b)).max(), equal_nan=False)


@pytest.mark.parametrize("option", ["hidden_dropout_prob", "attention_probs_dropout_prob"])
def test_dropout_follows_its_key_and_keeps_float32_master_weights(option):
    config = {"vocab_size": 16, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config |= {"intermediate_size": 32, "max_position_embeddings": 16, "initializer_range": 0.2}
    config |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, option: 0.5}
    model = Bert(config, rngs=nnx.Rngs(0), dtype="bfloat16", param_dtype="float32")
    ids = Ragged.from_list(SEQUENCES)
    first, again, other = (call(model, ids, dropout_key=jax.random.key(seed)).values for seed in (0, 0, 1))
    assert first.dtype == jnp.bfloat16
    assert {weight.dtype.name for weight in jax.tree.leaves(model)} == {"float32"}
    assert_array_equal(first, again)
    assert abs(np.float32(first) - np.float32(other)).max() > 0.1


def test_hidden_dropout_is_even_and_keeps_the_mean():
    dropped = np.asarray(jax.jit(dropout, static_argnums=1)(np.ones((600, 600), "f4"), 0.25, jax.random.key(0)))
    assert_allclose(np.unique(dropped), [0, 4 / 3], rtol=1e-6)
    assert abs(dropped.mean() - 1) < 0.005
    for lines in dropped, dropped.T:
        assert abs(lines.mean(1) - 1).max() < 0.12
        assert abs(np.corrcoef(lines) - np.eye(600)).max() < 0.25


def test_vmap_and_shard_map_over_dealt_buffers_equal_one_buffer(bert):
    want = call(bert, Ragged.from_list(SEQUENCES)).to_list()
    devices = min(2, jax.device_count())
    stack, index = pack_for_devices(SEQUENCES, devices, capacity=9)
    mapped = jax.vmap(lambda model, ids: model(ids).values, (None, 0))
    mesh = jax.make_mesh((devices,), ("data",), (AxisType.Auto,))
    for run in mapped, jax.shard_map(mapped, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data")):
        hidden = np.asarray(jax.jit(run)(bert, stack))
        for (device, slot), i in np.ndenumerate(index):
            if i >= 0:
                close(hidden[device, slice(*stack.offsets[device, slot : slot + 2])], want[i])


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_a_padded_batch_may_be_sharded(bert, axis_type):
    mesh = jax.make_mesh((3 if jax.device_count() >= 3 else 1,), ("data",), (axis_type,))
    inputs = jax.device_put(INPUTS, NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        program = call.lower(bert, **inputs).compile()
        hidden = program(bert, **inputs)
    close(np.asarray(hidden)[INPUTS["attention_mask"] == 1], expected("bert")["hidden"])
    if axis_type == AxisType.Explicit:
        assert not re.search("all-gather|all-reduce", program.as_text())


@pytest.mark.parametrize("shape", [(0, 4), (2, 4), (2, 0)])
def test_a_batch_without_tokens_gives_zeros(bert, shape):
    hidden = jax.jit(lambda model: model(np.ones(shape, int), np.zeros(shape, int)))(bert)
    assert_array_equal(hidden, np.zeros((*shape, 64)))


@pytest.mark.parametrize(
    ("message", "misuse"),
    {
        "65 tokens are longer than the limit, 64": lambda m: m(np.ones((1, 65), int)),
        "must be integers, got float": lambda m: m(np.ones((1, 3))),
        r"Ragged of shape \[T\] or an array \[B, S\], got \(3,\)": lambda m: m([1, 2, 3]),
        "attention_mask must have the shape": lambda m: m([[1, 2]], [[1]]),
        "token_type_ids must have the shape": lambda m: m([[1, 2]], token_type_ids=[0, 0]),
        "take no attention_mask": lambda m: m(Ragged.from_list([[1]]), [[1]]),
        "no sequence classifier": lambda m: m.classify(np.ones((1, 1, 64))),
        "no head for question answering": lambda m: m.token_logits(np.ones((1, 1, 64))),
        "dtype must be float32, float16 or bfloat16, got 'int8'": lambda m: Bert({}, rngs=None, dtype="int8"),
        "distinct names": lambda m: Bert({}, rngs=None, labels=["a", "a"]),
    }.items(),
)
def test_misuse_is_named(bert, message, misuse):
    with pytest.raises((TypeError, ValueError), match=message):
        misuse(bert)
