"""Decoders that are sharded over a mesh of host devices."""

import pickle

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import jax_ops
from jax_ops import Ragged, models
from jax_ops.models.cached_decoder import CachedDecoder
from tests.fixtures import adapter_cases
from tests.fixtures import family_cases as cases
from tests.text.compiles import counting_compiles

pytestmark = pytest.mark.filterwarnings("ignore:float8 gains no speed")

HOSTS = jax.devices("cpu")[:4]
MESH = Mesh(HOSTS, ("model",))
EXPLICIT = Mesh(HOSTS, ("model",), axis_types=(AxisType.Explicit,))
PAIRS = Mesh(np.reshape(HOSTS, (2, 2)), ("data", "model"))
EXPLICIT_PAIRS = Mesh(PAIRS.devices, PAIRS.axis_names, axis_types=(AxisType.Explicit,) * 2)

# One row of each family, with biases and windows where it can have them, and heads for four devices.
DECODERS = {
    "gpt2": {"n_head": 4},
    "bloom": {"n_head": 8},
    "llama-biases": {"num_attention_heads": 8, "num_key_value_heads": 4},
    "mistral": {"num_attention_heads": 8, "num_key_value_heads": 8},
    "qwen2-windows": {"num_attention_heads": 8, "num_key_value_heads": 2},
    "qwen3-windows": {"num_attention_heads": 8, "num_key_value_heads": 4},
    "gemma3_text-scaled": {"num_attention_heads": 4, "num_key_value_heads": 1},
}
PROMPTS = [cases.words(13, 3), cases.words(3, 5)]
IDS = Ragged.from_list(PROMPTS, 16)

logits = jax.jit(lambda model: model.logits(model(IDS)).values)


def write_decoder(folder, name, **options):
    """Random weights, of which no bias is zero, beside the tokenizer of the fixtures."""
    outline = models.from_pretrained(cases.write_checkpoint(folder / "outline", name, "causal"))
    config, rng = cases.widened(name, 4) | DECODERS[name] | options, np.random.default_rng(0)
    model = nnx.eval_shape(lambda: type(outline)(config, rngs=nnx.Rngs(0)))

    def draw(path, weight):
        is_gain = weight.ndim == 1 and "weight" in jax.tree_util.keystr(path)
        return rng.normal(is_gain, 0.2, weight.shape).astype(np.float32)

    jax.tree.map_with_path(draw, model).save_pretrained(folder / "model")
    for file in (folder / "outline").glob("tokenizer*"):
        file.rename(folder / "model" / file.name)
    return folder / "model"


def bytes_on(device, tree):
    shards = [shard for array in jax.tree.leaves(tree) for shard in array.addressable_shards]
    return sum(shard.data.nbytes for shard in shards if shard.device == device)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_decoder(tmp_path_factory.mktemp("llama"), "llama-biases")


@pytest.mark.parametrize("name", DECODERS)
def test_four_devices_give_the_ids_of_one_and_each_holds_a_quarter(name, tmp_path):
    folder = write_decoder(tmp_path, name)
    plain, sharded = models.from_pretrained(folder), models.from_pretrained(folder, mesh=MESH)
    spec, whole = plain.config.block, sum(x.nbytes for x in jax.tree.leaves(plain.layers))
    replicas = max(0, 4 - spec.num_kv_heads) * 2 * spec.head_size * spec.hidden_size * 4 * len(plain.layers)
    for device in HOSTS:
        assert 0.25 <= bytes_on(device, sharded.layers) / (whole + replicas) < 0.27
    assert_allclose(logits(sharded), logits(plain), rtol=0, atol=1e-3)
    assert sharded.generate(PROMPTS, 8, eos_ids=()) == plain.generate(PROMPTS, 8, eos_ids=())


@pytest.mark.parametrize("mesh", [EXPLICIT, PAIRS], ids=["explicit", "two axes"])
def test_other_meshes_whether_or_not_they_are_set(mesh, llama):
    plain, padded = models.from_pretrained(llama), np.array([PROMPTS[1]])
    with jax.set_mesh(mesh):
        sharded = models.Llama.from_pretrained(llama, mesh=mesh)
        hidden, beams = sharded(padded), sharded.generate(PROMPTS, 6, num_beams=2)
    assert_allclose(hidden, plain(padded), rtol=0, atol=1e-3)
    assert beams == plain.generate(PROMPTS, 6, num_beams=2)
    assert_allclose(logits(sharded), logits(plain), rtol=0, atol=1e-3)


@pytest.mark.parametrize("mesh", [MESH, EXPLICIT], ids=["auto", "explicit"])
def test_each_device_caches_its_own_replica_of_a_kv_head(mesh, tmp_path):
    model = CachedDecoder.of(models.from_pretrained(write_decoder(tmp_path, "qwen2-windows"), mesh=mesh))
    keys = jax.jit(lambda model: model.empty_caches(3, 16), keep_unused=True)(model)[0].keys
    assert keys.shape == (3, 16, 4, 32) and keys.sharding.shard_shape(keys.shape) == (3, 16, 1, 32)


def test_load_shards_a_checkpoint_or_a_module_which_then_only_generates(llama):
    prompt = cases.text_of(PROMPTS[0])
    expected = jax_ops.load(llama, dtype="float32", device=HOSTS[0]).generate(prompt, 6).ids
    sources = [(llama, MESH), (models.from_pretrained(llama), MESH), (models.from_pretrained(llama, mesh=MESH), None)]
    for source, mesh in sources:
        model = jax_ops.load(source, mesh=mesh)
        assert model.tasks == ("generate",) and model.generate(prompt, 6).ids == expected
        assert 0 < bytes_on(HOSTS[3], model._module.layers) == bytes_on(HOSTS[0], model._module.layers)
    with pytest.raises(ValueError, match=r"cannot embed: .*a sharded model only generates, so load it without"):
        model.embed(prompt)
    with pytest.raises(TypeError, match="a sharded model cannot be pickled"):
        pickle.dumps(model)


def test_a_sharded_model_compiles_ahead(tmp_path):
    model = jax_ops.load(write_decoder(tmp_path, "gpt2", n_positions=16), mesh=EXPLICIT)
    model.warm_up()
    with counting_compiles() as compiled:
        assert len(model.generate([cases.text_of(PROMPTS[1])] * 5, 6)) == 5
    assert compiled == []


@pytest.mark.parametrize("name", ["gpt2", "gemma3_text-scaled"])
def test_float8_rounds_on_a_mesh_as_on_one_device(name, tmp_path):
    folder = write_decoder(tmp_path, name)
    model = jax_ops.load(folder, mesh=MESH, quantize="float8")
    wide = jax.device_put(models.from_pretrained(folder), HOSTS[0])  # a GPU's last digits would tip some roundings
    assert model.describe()["quantize"] == "float8"
    sharded, narrow, exact = (np.asarray(logits(each)) for each in (model._module, wide.quantize("float8"), wide))
    assert abs(sharded - narrow).mean() < 0.1 * abs(narrow - exact).mean()
    assert model.generate(cases.text_of(PROMPTS[0]), 4).ids[0] == narrow[len(PROMPTS[0]) - 1].argmax()


def test_an_adapter_is_merged_and_the_weights_keep_their_type(tmp_path):
    adapter = adapter_cases.write_adapter(tmp_path, "whole-table")
    sharded = models.from_pretrained(adapter, mesh=MESH)
    assert_allclose(logits(sharded), logits(models.from_pretrained(adapter)), rtol=0, atol=1e-3)
    mixed = models.from_pretrained(adapter, dtype="bfloat16", param_dtype="float32", mesh=MESH)
    assert mixed.dtype == "bfloat16" and {x.dtype.name for x in jax.tree.leaves(mixed)} == {"float32"}


@pytest.mark.parametrize("read", [models.from_pretrained, jax_ops.load])
def test_what_cannot_be_sharded(read, llama, tmp_path):
    with pytest.raises(TypeError, match=r"mesh must be a jax\.sharding\.Mesh, got list"):
        read(llama, mesh=HOSTS)
    with pytest.raises(ValueError, match=r"must have an axis 'model' .* its axes are \('x',\)"):
        read(llama, mesh=Mesh(HOSTS, ("x",)))
    with pytest.raises(ValueError, match=r"8 heads, 4 KV heads and an inner size of 96 over 3 .* may have 1, 2, 4, 8$"):
        read(llama, mesh=Mesh(HOSTS[:3], ("model",)))
    with pytest.raises(ValueError, match=r"inner size of 90 over 4 devices: .* may have 1, 2$"):
        read(write_decoder(tmp_path, "llama-biases", intermediate_size=90), mesh=MESH)
    with pytest.raises(ValueError, match="Bert: only a decoder can be sharded"):
        read(cases.write_checkpoint(tmp_path / "bert", "bert"), mesh=PAIRS)


def test_what_load_refuses(llama, tmp_path):
    with pytest.raises(ValueError, match="either a device or a mesh"):
        jax_ops.load(llama, mesh=MESH, device="cpu")
    with pytest.raises(ValueError, match="only generates, and this Llama cannot"):
        jax_ops.load(cases.write_checkpoint(tmp_path, "llama", "sequence"), mesh=MESH)
    sharded, wrapped = models.from_pretrained(llama, mesh=MESH), models.from_pretrained(llama)
    for options in {"mesh": PAIRS}, {"device": "cpu"}, {"quantize": "float8"}:
        with pytest.raises(ValueError, match="sharded already"):
            jax_ops.load(sharded, **options)
    wrapped.layers[1].down = nnx.LoRA(96, 2, 64, base_module=wrapped.layers[1].down, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="a part of another class, such as a wrapper"):
        jax_ops.load(wrapped, mesh=MESH)


def test_what_a_sharded_module_refuses(llama, tmp_path):
    model = models.from_pretrained(llama, mesh=EXPLICIT_PAIRS)
    actions = {
        "cannot be saved: read it without a mesh": lambda: model.save_pretrained(tmp_path),
        "cannot take adapters: read it without a mesh": lambda: models.add_lora(model, rngs=nnx.Rngs(0)),
        "cannot take a dropout_key": lambda: jax.jit(lambda key: model(IDS, dropout_key=key))(jax.random.key(0)),
        "cannot be quantised, but jax_ops.load": lambda: model.quantize("float8"),
        "has no gradients: to train it": lambda: jax.grad(lambda model: logits(model).sum())(model),
        "takes inputs that are whole on each device": lambda: model(
            jax.device_put(np.ones((2, 4), np.int32), NamedSharding(EXPLICIT_PAIRS, P("data")))
        ),
    }
    for words, action in actions.items():
        with pytest.raises(ValueError, match=f"a sharded model {words}"):
            action()
    with pytest.raises(TypeError, match="a sharded model cannot be pickled"):
        pickle.dumps(model)
    model.layers[0] = models.from_pretrained(llama).layers[0]
    with pytest.raises(ValueError, match="must all be sharded over one mesh"):
        logits(model)
