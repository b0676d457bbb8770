"""A saved checkpoint is whole, its config describes its weights, and nothing of an older model stays beside it."""

import itertools
import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_ops.models import Bert, Bloom, Gpt2, Llama
from tests.checkpoint.mock_hub import add_dense_module, shard
from tests.fixtures import decoder_files
from tests.fixtures.encoder_files import ENCODERS, altered

DECODERS = {"gpt2": Gpt2, "llama": Llama, "bloom": Bloom}
TINY_GPT2 = {"vocab_size": 20, "n_embd": 8, "n_head": 1, "n_layer": 1, "n_positions": 8}


def load(name, **options):
    if name in DECODERS:
        return DECODERS[name].from_pretrained(decoder_files.FOLDER / name, **options)
    return Bert.from_pretrained(ENCODERS / name, **options)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def weights_of(model):
    return [np.asarray(leaf) for leaf in jax.tree.leaves(model)]


def resize(owner, name, size, axis=0):
    weight = np.asarray(getattr(owner, name)[...])
    setattr(owner, name, nnx.Param(jnp.asarray(np.take(weight, np.arange(size), axis, mode="wrap"))))


def keep_last_layer(model):
    model.layers = nnx.List([model.layers[1]])


def repeat_a_layer(model):
    model.layers = nnx.List([*model.layers, model.layers[0]])


def grow_vocabulary(model):
    resize(getattr(model, "embeddings", model), "tokens", 400)
    if getattr(model, "output", None) is not None:
        resize(model, "output", 400)


def grow_positions(model):
    resize(getattr(model, "embeddings", model), "positions", 333)


def add_token_types(model):
    resize(model.embeddings, "types", 3)


def narrow_the_layers(model):
    for layer in model.layers:
        resize(layer.up, "weight", 40 if isinstance(model, Llama) else 20)
        resize(layer.down, "weight", 20, axis=1)
        if layer.up.bias is not None:
            resize(layer.up, "bias", 20)


def keep_two_labels(model):
    for name in "weight", "bias":
        resize(model.tagger or model.classifier.out, name, 2)


def drop_the_classifier(model):
    model.classifier = None


def answer_instead(model):
    model.classifier, model.span_head = None, nnx.data(load("distilbert-answerer").span_head)


def untie(model):
    model.output = nnx.data(nnx.Param(-model.tokens[...]))


def tie(model):
    model.output = None


TWO_LABELS = {"id2label": {"0": "LABEL_0", "1": "LABEL_1"}, "problem_type": None}
CHANGES = [
    ("bert", keep_last_layer, {"num_hidden_layers": 1}),
    ("distilbert-classifier", keep_last_layer, {"n_layers": 1}),
    ("gpt2", keep_last_layer, {"n_layer": 1}),
    ("llama", keep_last_layer, {"num_hidden_layers": 1}),
    ("bloom", keep_last_layer, {"n_layer": 1}),
    ("bert", repeat_a_layer, {"num_hidden_layers": 3}),
    ("llama", repeat_a_layer, {"num_hidden_layers": 3}),
    *((name, grow_vocabulary, {"vocab_size": 400}) for name in ("bert", "distilbert-answerer", *DECODERS)),
    ("roberta-classifier", grow_positions, {"max_position_embeddings": 333}),
    ("gpt2", grow_positions, {"n_positions": 333}),
    ("xlm-roberta-reranker", add_token_types, {"type_vocab_size": 3}),
    ("distilbert-classifier", narrow_the_layers, {"hidden_dim": 20}),
    ("gpt2", narrow_the_layers, {"n_inner": 20}),
    ("llama", narrow_the_layers, {"intermediate_size": 20}),
    ("roberta-classifier", keep_two_labels, TWO_LABELS),
    ("bert-tagger", keep_two_labels, TWO_LABELS),
    ("bert-classifier", drop_the_classifier, {"architectures": ["BertModel"], "id2label": None}),
    ("distilbert-classifier", answer_instead, {"architectures": ["DistilBertForQuestionAnswering"], "id2label": None}),
    ("gpt2", untie, {"tie_word_embeddings": False}),
    ("llama", tie, {"tie_word_embeddings": True}),
]


@pytest.mark.parametrize("name, change, options", CHANGES)
def test_the_saved_config_describes_changed_weights(name, change, options, tmp_path):
    change(model := load(name))
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert {key: config.get(key) for key in options} == options
    np.testing.assert_equal(weights_of(type(model).from_pretrained(tmp_path)), weights_of(model))


def test_every_name_of_a_size_follows_the_weights(tmp_path):
    keep_last_layer(model := Gpt2(TINY_GPT2 | {"n_layer": 2, "num_hidden_layers": 2}, rngs=nnx.Rngs(0)))
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["n_layer"] == config["num_hidden_layers"] == 1


def test_a_weight_of_a_wider_type_is_not_to_be_rounded(tmp_path):
    model = load("bert", dtype="bfloat16")
    model.pooler.weight = nnx.Param(model.pooler.weight[...].astype(jnp.float32))
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "float32"


REFUSALS = {
    "layers.1.up.bias has the shape (20,), but the rest of the model implies (48,)": (
        "bert",
        lambda model: resize(model.layers[1].up, "bias", 20),
    ),
    "output has the shape (258, 24), but the rest of the model implies (300, 24)": (
        "llama",
        lambda model: resize(model, "tokens", 300),
    ),
    "layers.0.qkv.bias is missing": ("gpt2", lambda model: setattr(model.layers[0].qkv, "bias", None)),
    "pooler.bias is missing": ("bert-classifier", lambda model: setattr(model, "pooler", None)),
    "gate has no place": ("bloom", lambda model: setattr(model, "gate", nnx.Param(jnp.ones(3)))),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_weights_that_no_config_describes_are_refused(message, tmp_path):
    name, change = REFUSALS[message]
    change(model := load(name))
    with pytest.raises(ValueError) as error:
        model.save_pretrained(tmp_path / "saved")
    assert str(error.value).startswith(f"cannot save the model: the weight {message}")
    assert contents(tmp_path) == {}


def test_the_modules_of_sentence_transformers_are_saved_whole(tmp_path):
    folder = add_dense_module(altered("bert", tmp_path))
    (folder / "2_Dense" / "inner").mkdir()  # as a router's modules lie
    (folder / "2_Dense" / "inner" / "model.safetensors").write_text("weights")
    (folder / "sentencepiece.bpe.model").write_text("pieces")
    before = contents(folder)
    for target in tmp_path / "saved", folder:
        Bert.from_pretrained(folder).save_pretrained(target)
        after = contents(target)
        for name in set(before) - {"config.json", "model.safetensors", "expected.json"}:
            assert after[name] == before[name]


def test_a_module_that_came_without_its_weights_is_a_warning_when_saved(tmp_path):
    model = Bert.from_pretrained(add_dense_module(altered("bert", tmp_path), weights=[]))
    with pytest.warns(UserWarning, match=r"saved without 2_Dense/model\.safetensors"):
        model.save_pretrained(tmp_path / "saved")


USERS_FILES = {"notes.txt": b"mine", "probe.safetensors": b"mine", "2_Dense/plot.png": b"mine", "runs/1.json": b"{}"}


def old_model(tmp_path):
    """Sharded, with modules, weights in other formats, and files of the user's among them."""
    folder = shard(add_dense_module(altered("bert", tmp_path)), pattern="part{}.safetensors")
    (folder / "expected.json").unlink()
    others = ["model-00003-of-00007.safetensors", "pytorch_model.bin", "generation_config.json", "tokenizer.model"]
    for name, content in (dict.fromkeys(others, b"{}") | USERS_FILES).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("make", [lambda: Gpt2(TINY_GPT2, rngs=nnx.Rngs(0)), lambda: load("bert-reranker")])
def test_only_the_users_files_stay_of_a_folder_that_held_another_model(make, tmp_path):
    folder, model = old_model(tmp_path), make()
    model.save_pretrained(folder)
    model.save_pretrained(tmp_path / "new")
    alone, after = contents(tmp_path / "new"), contents(folder)
    assert after.keys() == {*alone, *USERS_FILES, "2_Dense", "runs"}
    assert USERS_FILES.items() <= after.items()
    np.testing.assert_equal(weights_of(type(model).from_pretrained(folder)), weights_of(model))


def test_a_new_model_of_the_same_config_does_not_inherit_end_tokens(tmp_path):
    folder = decoder_files.copy("gpt2", tmp_path)
    config = json.loads((folder / "config.json").read_text())
    Gpt2(config, rngs=nnx.Rngs(0)).save_pretrained(folder)
    assert Gpt2.from_pretrained(folder).config.eos_ids == (config["eos_token_id"],)
    assert not (folder / "tokenizer.json").exists()


def test_a_tokenizer_that_the_user_put_beside_a_model_stays_while_it_trains(tmp_path):
    (tmp_path / "tokenizer.json").write_text("mine")
    for step in range(2):
        Gpt2(TINY_GPT2, rngs=nnx.Rngs(step)).save_pretrained(tmp_path)
        assert (tmp_path / "tokenizer.json").read_text() == "mine"
    Gpt2(TINY_GPT2 | {"vocab_size": 30}, rngs=nnx.Rngs(0)).save_pretrained(tmp_path)
    assert not (tmp_path / "tokenizer.json").exists()


def test_an_old_model_cannot_have_files_outside_its_folder_removed(tmp_path):
    (tmp_path / "shared").mkdir()
    for name in "w.safetensors", "config.json":
        (tmp_path / "shared" / name).write_text("another model's")
    files = {"model.safetensors.index.json": {"weight_map": {"a": "../shared/w.safetensors", "b": "notes.txt"}}}
    files |= {"modules.json": [{"path": path} for path in ("../shared", "link", ".")], "notes.txt": "mine"}
    folder, before = altered("bert", tmp_path, files=files), contents(tmp_path / "shared")
    (folder / "link").symlink_to(tmp_path / "shared")
    load("gpt2").save_pretrained(folder)
    assert contents(tmp_path / "shared") == before
    assert (folder / "notes.txt").exists() and not (folder / "model.safetensors.index.json").exists()


def test_an_adapter_in_the_folder_stays_with_a_warning(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.warns(UserWarning, match="transformers applies the adapter"):
        load("gpt2").save_pretrained(tmp_path)
    assert (tmp_path / "adapter_config.json").exists()


@pytest.mark.parametrize("failure, after_moving", [(OSError, False), (KeyboardInterrupt, True)])
def test_a_failure_at_any_move_leaves_the_folder_as_it_was(failure, after_moving, tmp_path, monkeypatch):
    folder, replace = old_model(tmp_path), os.replace
    model = Bert.from_pretrained(add_dense_module(altered("bert", tmp_path / "source"), "3_Dense"))
    before = contents(folder)
    for failing in itertools.count():
        moves = itertools.count()

        def replace_or_fail(source, target, moves=moves, failing=failing):
            fails = next(moves) == failing
            if after_moving or not fails:
                replace(source, target)
            if fails:
                raise failure

        monkeypatch.setattr(os, "replace", replace_or_fail)
        try:
            model.save_pretrained(folder)
            break
        except failure:
            assert contents(folder) == before
    assert failing > 10


def test_a_folder_in_the_place_of_a_file_is_refused(tmp_path):
    (tmp_path / "tokenizer.json").mkdir()
    with pytest.raises(IsADirectoryError):
        load("gpt2").save_pretrained(tmp_path)
    assert contents(tmp_path) == {"tokenizer.json": False}
