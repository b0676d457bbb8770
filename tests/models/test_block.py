"""The block calls its submodules, and trains in every arrangement."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

from jax_ops import Ragged, models
from jax_ops.models.block import Block
from jax_ops.models.parts import Initializer, Linear, Norm
from jax_ops.models.spec import NormSpec
from tests.fixtures import family_cases as cases

IDS = Ragged.from_list([cases.SEQUENCES[0], cases.SEQUENCES[2]], 28)
LINEARS = ("qkv", "attention_out", "up", "down")

call = jax.jit(lambda model, **options: model(IDS, **options).values)


@pytest.fixture
def load(tmp_path):
    return lambda name, head="base": models.from_pretrained(cases.write_checkpoint(tmp_path, name, head))


def add_lora(owner, name, merged_owner):
    """Wraps one linear layer, and adds the same change to the weight of its copy."""
    linear, merged = getattr(owner, name), getattr(merged_owner, name)
    outputs, inputs = linear.weight.shape
    noise = nnx.initializers.normal(0.2)
    lora = nnx.LoRA(inputs, 2, outputs, base_module=linear, b_initializer=noise, rngs=nnx.Rngs(len(name)))
    setattr(owner, name, lora)
    merged.weight[...] += jnp.matmul(lora.lora_a[...], lora.lora_b[...], precision="highest").T


class DoubledNorm(Norm):
    def __call__(self, x):
        return 2 * super().__call__(x)


def double_norm(norm, merged):
    norm.__class__ = DoubledNorm
    merged.weight[...] = 2 * merged.weight[...] + merged.spec.offset
    if merged.bias is not None:
        merged.bias[...] *= 2


def wrap_every_part(model, merged):
    for block, merged_block in zip(model.layers, merged.layers, strict=True):
        for name in LINEARS:
            add_lora(block, name, merged_block)
    norms = [[node for _, node in nnx.iter_graph(each) if isinstance(node, Norm)] for each in (model, merged)]
    for pair in zip(*norms, strict=True):
        double_norm(*pair)


@pytest.mark.parametrize("name", ["bert", "modernbert", "gemma3_text"])
def test_wrappers_and_subclasses_of_the_parts_take_effect(name, load):
    plain, model, merged = load(name), load(name), load(name)
    wrap_every_part(model, merged)
    with jax.default_matmul_precision("highest"):
        got, want = call(model), call(merged)
    assert_allclose(got, want, rtol=0, atol=2e-4 * abs(want).max())
    assert abs(want - call(plain)).max() > 0.1


def test_they_take_effect_in_generation_too(load):
    model, merged = load("qwen2", "causal"), load("qwen2", "causal")
    wrap_every_part(model, merged)
    index = cases.stored("qwen2")["index"]
    with jax.default_matmul_precision("highest"):
        got, want = (each.generate(index["prompts"], cases.NEW_TOKENS, eos_ids=()) for each in (model, merged))
    assert got == want != index["greedy"]


class Skipped(Block):
    def __call__(self, x, attention, cache=None, **options):
        return x, cache


def test_a_subclass_of_the_block_takes_effect(load):
    model, shorter = load("bert"), load("bert")
    model.layers[1].__class__ = Skipped
    shorter.layers = nnx.List([shorter.layers[0]])
    assert_allclose(call(model), call(shorter), rtol=0, atol=1e-5)


class Counted(Linear):
    def __call__(self, x):
        self.calls[...] += 1
        return super().__call__(x)


def test_a_part_may_keep_state_under_jit(load):
    model = load("llama")
    part = model.layers[0].up
    part.__class__, part.calls = Counted, nnx.Variable(jnp.zeros(()))
    nnx.jit(lambda model: model(IDS))(model)
    assert part.calls[...] == 1


def test_an_eager_gradient_is_compiled_once(load):
    model, compiled = load("bert"), []
    gradient = jax.grad(lambda model: model(IDS).values[:, 0].sum())
    gradient(model)

    def listen(event, duration, **details):
        compiled.extend([details] if event.endswith("backend_compile_duration") else [])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        gradient(model)
        assert compiled == []
        jax.jit(lambda: 1)()
        assert compiled  # so the listener does hear of them
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("name", ["mpnet", "modernbert", "gemma3_text"])
def test_every_weight_gets_its_gradient(name, load):
    model = load(name)
    model.pooler = None
    mix = np.random.default_rng(0).standard_normal((28, 16), np.float32)
    loss = jax.jit(jax.value_and_grad(lambda model: (model(IDS).values * mix).sum()))
    gradients = loss(model)[1]
    assert all(np.asarray(gradient).any() for gradient in jax.tree.leaves(gradients))
    signs = jax.tree.map(np.sign, gradients)
    ahead, behind = (loss(jax.tree.map(lambda w, s, h=h: w + h * s, model, signs))[0] for h in (2e-5, -2e-5))
    slope = sum(abs(np.asarray(gradient)).sum() for gradient in jax.tree.leaves(gradients))
    assert float(ahead - behind) / 4e-5 == pytest.approx(slope, rel=0.02)


@pytest.mark.parametrize(
    "name, kind, option", [("gpt2", models.Gpt2, "resid_pdrop"), ("modernbert", models.ModernBert, "mlp_dropout")]
)
def test_dropout_follows_its_key_in_a_pre_norm_block(name, kind, option):
    config = cases.config_of(name) | {"attn_pdrop": 0, "embd_pdrop": 0, "initializer_range": 0.3, option: 0.5}
    model = kind(config, rngs=nnx.Rngs(0))
    first, again, other = (call(model, dropout_key=jax.random.key(seed)) for seed in (0, 0, 1))
    assert_array_equal(first, again)
    assert abs(first - other).max() > 0.1


def test_a_norm_without_its_offset_is_equal_and_leaves_the_original_alone():
    norm = Norm(8, NormSpec("rms", 1e-6, bias=False, offset=1.0), Initializer(nnx.Rngs(0), jnp.bfloat16, 1))
    norm.weight[...] = weight = jnp.linspace(0.001, 0.1, 8, dtype=jnp.bfloat16)
    twin, x = norm.without_offset(), jnp.arange(16.0).reshape(2, 8)
    assert not twin.spec.offset and (twin(x) == norm(x)).all()
    assert norm.spec.offset == 1 and (norm.weight[...] == weight).all()
