"""float8 modules and tasks."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_array_equal

import jax_ops
from jax_ops import Ragged, models
from jax_ops._core import slow_path
from jax_ops.text.head import Head, hidden_for
from tests.core.test_gpus import A100, H100, HOSTS, install, needs_cuda_build  # noqa: F401
from tests.fixtures import family_cases as cases
from tests.fixtures.encoder_files import TEXTS
from tests.models.test_families_kernels import traced

pytestmark = pytest.mark.filterwarnings("ignore:float8 gains no speed")

IDS = Ragged.from_list([np.arange(4, 50), np.arange(50, 20, -1)] * 4, 304)
KINDS = ["bert", "mpnet", "nomic_bert", "modernbert-biases", "gpt2", "qwen3", "gemma3_text"]

call = jax.jit(lambda model: model(IDS).values.astype(jnp.float32))


def cosines(a, b):
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


def random_model(name, dtype="float32"):
    """At sizes that the kernels take. No bias is zero, and no gain is one."""
    config, rng = cases.widened(name, 8) | {"query_pre_attn_scalar": 64}, np.random.default_rng(0)
    outline = nnx.eval_shape(lambda: getattr(models, cases.CASES[name].module)(config, rngs=nnx.Rngs(0), dtype=dtype))

    def draw(path, weight):
        is_gain = weight.ndim == 1 and "weight" in jax.tree_util.keystr(path) and name != "gemma3_text"
        return (rng.normal(is_gain, 0.3 if weight.ndim == 1 else 0.06, weight.shape)).astype(dtype)

    return jax.tree.map_with_path(draw, outline)


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_block_is_near_its_wide_self_in_half_the_memory(name):
    model = random_model(name, "bfloat16")
    quantised = model.quantize("float8")
    similar = cosines(call(quantised), call(model))
    assert 0.99 < similar.mean() < 0.99995 and similar.min() > 0.97
    size = lambda layers: sum(x.nbytes for x in jax.tree.leaves(layers))
    assert size(quantised.layers) < 0.55 * size(model.layers)


def rescale(before, after, rows, columns):
    before.weight[...] = jnp.asarray(before.weight[...]).at[rows].multiply(1000)
    if before.bias is not None:
        before.bias[...] = jnp.asarray(before.bias[...]).at[rows].multiply(1000)
    if after:
        after.weight[...] = jnp.asarray(after.weight[...]).at[:, columns].divide(1000)


OUTLIERS = {
    "inner": lambda block: rescale(block.up, block.down, slice(-3, None), slice(-3, None)),
    "inner, with its effect": lambda block: rescale(block.up, None, slice(-3, None), None),
    "values": lambda block: rescale(block.qkv, block.attention_out, slice(-3, None), slice(-3, None)),
    "norm": lambda block: rescale(block.mlp_norm or block.attention_norm, block.up, slice(3), slice(3)),
    "stream": lambda block: rescale(block.attention_out, None, slice(3), None),
}


@pytest.mark.parametrize("where", OUTLIERS)
@pytest.mark.parametrize("name", ["bert", "modernbert-biases"])
def test_activations_a_thousand_times_the_rest_are_not_clipped(name, where):
    model = jax.tree.map(jnp.asarray, random_model(name, "bfloat16"))
    OUTLIERS[where](model.layers[1])
    similar = cosines(call(model.quantize("float8")), call(model))
    assert similar.mean() > 0.98 and np.quantile(similar, 0.1) > 0.97


def test_the_input_that_reaches_a_bound_is_not_clipped():
    """Each row points along the weights of one inner unit."""
    model = jax.tree.map(jnp.asarray, random_model("gpt2", "bfloat16"))
    block = model.layers[0]
    block.attention_out.weight[...] *= 0
    block.attention_out.bias[...] *= 0
    rows = (block.up.weight[...] * block.mlp_norm.weight[...])[:128]
    run = jax.jit(lambda model: model.run_layers(Ragged(rows, jnp.arange(129), 1)).values)
    assert cosines(run(model.quantize("float8")), run(model)).min() > 0.99


def test_what_a_quantised_model_refuses(tmp_path):
    wide = models.from_pretrained(cases.write_checkpoint(tmp_path, "bert", "base"))
    before, model = call(wide), wide.quantize("float8")
    assert_array_equal(call(wide), before)
    with pytest.raises(ValueError, match="has no gradients: train the model that it was made from"):
        jax.grad(lambda model: call(model).sum())(model)
    actions = {
        "be saved": lambda: model.save_pretrained(tmp_path / "out"),
        "take adapters": lambda: models.add_lora(model, rngs=nnx.Rngs(0)),
        "take a dropout_key": lambda: model(IDS, dropout_key=jax.random.key(0)),
    }
    for words, action in actions.items():
        with pytest.raises(ValueError, match=f"Bert: a quantised model cannot {words}: use the one"):
            action()
    assert not (tmp_path / "out").exists()
    with pytest.raises(ValueError, match="'float8', got 'int8'"):
        jax_ops.load(tmp_path, quantize="int8")
    model.layers = nnx.List([model.layers[1]])
    with pytest.raises(ValueError, match="choose the layers first"):
        call(model)
    wide.layers[1].up = nnx.LoRA(16, 2, 24, base_module=wide.layers[1].up, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"layers\.1 has a part of another class"):
        wide.quantize("float8")


def test_load_quantises_a_checkpoint_or_a_module_and_can_be_pickled(tmp_path):
    folder, texts = cases.write_checkpoint(tmp_path, "qwen3", "causal"), [cases.text_of(cases.SEQUENCES[0])]
    model = jax_ops.load(folder, dtype="float32", quantize="float8")
    assert model.describe()["quantize"] == "float8"
    expected = model.embed(texts)
    assert 0.9 < cosines(expected, jax_ops.load(folder, dtype="float32").embed(texts)).min() < 0.99999
    for other in jax_ops.load(models.from_pretrained(folder).quantize("float8")), pickle.loads(pickle.dumps(model)):
        assert_array_equal(other.embed(texts), expected)
    assert len(model.generate(texts[0], max_new_tokens=2).ids) > 0


class EveryToken(Head):
    def __call__(self, encoded):
        return encoded.hidden.values


@needs_cuda_build
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["bert", "modernbert", "qwen3"])
def test_on_hopper_the_layers_are_one_chain_with_no_pass_to_convert(name, install):  # noqa: F811
    install(H100)
    slow_path._warn_once.cache_clear()
    as_a_task = lambda model, ids: hidden_for(EveryToken(), model, ids, None, prunes=False)
    program = traced(name, HOSTS[0], quantize=True, call=as_a_task).lower(lowering_platforms=("cuda",)).as_text()
    handlers = set(re.findall(r'handler = \\?"(\w+)', program))
    assert {"float8_linear_activate", "float8_linear_add_norm", "varlen_attention_qkv_to_float8"} <= handlers
    assert program.count("@jax_ops_chain") == 1 and "dot_general" not in program
    assert not re.search(r"convert .* -> tensor<\S*f8E4M3FN>", program)


@needs_cuda_build
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
def test_on_hopper_a_decoder_widens_its_weights_inside_the_products(name, install):  # noqa: F811
    install(H100)
    slow_path._warn_once.cache_clear()
    program = traced(name, HOSTS[0], quantize=True).lower(lowering_platforms=("cuda",)).as_text()
    assert {name for name in re.findall(r'handler = \\?"(\w+)', program) if "linear" in name} == {"widening_linear"}
    assert "dot_general" not in program and not re.search(r"convert .*f8E4M3FN", program)


@needs_cuda_build
def test_another_gpu_warns_once(install):  # noqa: F811
    install(A100)
    slow_path._warn_once.cache_clear()
    with pytest.warns(UserWarning, match="float8 gains no speed") as caught:
        traced("bert", HOSTS[0], quantize=True).lower(lowering_platforms=("cuda",))
    assert len(caught) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", KINDS)
def test_the_gpu_agrees_with_the_cpus_emulation(name):
    model = random_model(name, "bfloat16").quantize("float8")
    assert cosines(call(model), call(jax.device_put(model, jax.devices("cpu")[0]))).mean() > 0.995


@pytest.mark.hub
@pytest.mark.filterwarnings("ignore:.* truncated to")
@pytest.mark.parametrize(
    "name",
    ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2", "sentence-transformers/all-mpnet-base-v2"],
)
def test_real_embeddings_keep_their_direction(name):
    wide, narrow = (jax_ops.load(name, quantize=format).embed(TEXTS, max_length=32) for format in (None, "float8"))
    similar = cosines(wide, narrow)
    assert 0.995 <= similar.mean() < 0.9999 and similar.min() >= 0.97
