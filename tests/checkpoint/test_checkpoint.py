import errno
import shutil

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy

import jax_ops
from jax_ops.models import Bert
from tests.fixtures.encoder_files import ENCODERS, NAMES, altered, read, stored_weights

QUERY = "encoder.layer.1.attention.self.query.weight"


def assert_same_model(folder, name, **options):
    got, want = (jax.tree.leaves(Bert.from_pretrained(f, **o)) for f, o in ((folder, options), (ENCODERS / name, {})))
    for a, b in zip(got, want, strict=True):
        np.testing.assert_array_equal(a, b)


def renamed(rename):
    return lambda weights: {rename(name): tensor for name, tensor in weights.items()}


def without(unwanted):
    return lambda weights: {name: tensor for name, tensor in weights.items() if unwanted not in name}


def adding(name, tensor):
    return lambda weights: weights | {name: tensor}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


QUIRKS = {
    "a prefix": ("bert", {"weights": renamed("bert.{}".format)}),
    "no prefix": ("roberta-classifier", {"weights": renamed(lambda name: name.removeprefix("roberta."))}),
    "gamma and beta": (
        "bert",
        {"weights": renamed(lambda n: n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"))},
    ),
    "position ids": ("bert", {"weights": adding("embeddings.position_ids", np.arange(64)[None])}),
    "a pre-training head": ("bert", {"weights": adding("cls.predictions.bias", np.zeros(3, "f4"))}),
    "float32": ("bert", {"weights": lambda weights: {name: np.float32(w) for name, w in weights.items()}}),
    "a head that architectures denies": ("bert-reranker", {"architectures": ["BertModel"]}),
    "a head that architectures invents": ("bert", {"architectures": ["BertForQuestionAnswering"]}),
    "no architectures": ("distilbert-classifier", {"architectures": None}),
}


@pytest.mark.parametrize("quirk", QUIRKS)
def test_quirks_of_real_checkpoints_change_nothing(quirk, tmp_path):
    name, changes = QUIRKS[quirk]
    assert_same_model(altered(name, tmp_path, **changes), name)


def test_sharded_weights_load_and_a_lost_shard_is_named(tmp_path):
    weights = stored_weights("bert")
    shards = {name: f"model-{i % 3}.safetensors" for i, name in enumerate(weights)}
    files = {"model.safetensors": None, "model.safetensors.index.json": {"weight_map": shards}}
    folder = altered("bert", tmp_path, files=files)
    for shard in set(shards.values()):
        safetensors.numpy.save_file({name: weights[name] for name in weights if shards[name] == shard}, folder / shard)
    assert_same_model(folder, "bert")
    (folder / "model-1.safetensors").unlink()
    with pytest.raises(ValueError, match=r"has no model-1\.safetensors"):
        Bert.from_pretrained(folder)


def modules(kind, path=""):
    return {"files": {"modules.json": [{"type": kind, "path": path}]}}


FAULTS = {
    "has no config.json": {"files": {"config.json": None}},
    "cannot read config.json": {"files": {"config.json": '{"model_type": "be'}},
    "config.json must hold a JSON object": {"files": {"config.json": "[]"}},
    "config.json has no model_type": {"model_type": None},
    "model type 't5' is not supported, only bert, bloom, camembert, distilbert,": {"model_type": "t5"},
    "position_embedding_type = 'relative_key'": {"position_embedding_type": "relative_key"},
    "is_decoder = True": {"is_decoder": True},
    "quantization_config": {"quantization_config": {"bits": 4}},
    "hidden_act = 'mish' is not supported, only gelu,": {"hidden_act": "mish"},
    "hidden_size must be a whole number, got '64'": {"hidden_size": "64"},
    "5 attention heads do not divide": {"num_attention_heads": 5},
    "pytorch_model.bin are never loaded": {"files": {"model.safetensors": None, "pytorch_model.bin": "x"}},
    "model.safetensors is truncated or is not": {"files": {"model.safetensors": "version https://git-lfs"}},
    "refers to ../w, which lies outside": {
        "files": {"model.safetensors": None, "model.safetensors.index.json": {"weight_map": {"a": "../w"}}}
    },
    f"weight {QUERY} is missing": {"weights": without(QUERY)},
    "weight pooler.dense.weight is missing": {"weights": without("pooler.dense.weight")},
    "weight adapter.weight is not part of": {"weights": adding("adapter.weight", np.zeros(1, "f4"))},
    "which reads embeddings.LayerNorm, embeddings.pos": {"weights": adding("adapter.weight", np.zeros(1, "f4"))},
    "weight encoder.layer.1.": {"num_hidden_layers": 1},
    f"weight {QUERY} twice": {"weights": adding(f"bert.{QUERY}", np.zeros(1, "f4"))},
    "has shape (64, 48), but config.json implies (64, 50)": {"intermediate_size": 50},
    f"weight {QUERY} has the type I8": {"weights": adding(QUERY, np.zeros((64, 64), "i1"))},
    "has no tokenizer": {"files": {"tokenizer.json": None}},
    "cannot read tokenizer.json": {"files": {"tokenizer.json": "{"}},
    "module sentence_transformers.models.Dense": modules("sentence_transformers.models.Dense", "2_Dense"),
    "module custom.Pooling": modules("custom.Pooling"),
    "has no 1_Pooling/config.json": {"files": {"1_Pooling/config.json": None}},
    "pooling weightedmean is not": {"files": {"1_Pooling/config.json": {"pooling_mode": "weightedmean"}}},
    "pooling cls+mean is not supported": {"files": {"1_Pooling/config.json": {"pooling_mode": ["cls", "mean"]}}},
    "option truncation_side": {"files": {"tokenizer_config.json": {"truncation_side": "left"}}},
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_checkpoint_is_one_line_that_names_the_fault(message, tmp_path):
    folder = altered("bert", tmp_path, **FAULTS[message])
    with pytest.raises(ValueError) as error:
        jax_ops.load(folder)
    assert str(error.value).startswith(f"{folder}: ")
    assert message in str(error.value)
    assert "\n" not in str(error.value)


def test_a_cut_download_and_a_wrong_path_are_named(tmp_path):
    weights = altered("bert", tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    for source, message in [(weights.parent, "is truncated"), (weights, "is a file"), ("./absent", "no such folder")]:
        with pytest.raises(ValueError, match=message):
            Bert.from_pretrained(source)


def test_a_classifier_without_its_pooler_or_its_labels_is_an_error(tmp_path):
    with pytest.raises(ValueError, match=r"pooler\.dense\.\w+ is missing"):
        Bert.from_pretrained(altered("bert-reranker", tmp_path, weights=without("pooler")))
    with pytest.raises(ValueError, match=r"id2label in config\.json must name the 3 labels"):
        Bert.from_pretrained(altered("bert-classifier", tmp_path, id2label={"0": "one"}))


@pytest.mark.parametrize("offline_mode", [True, False])
def test_without_a_network_a_cached_model_loads_and_another_is_one_line(offline_mode, tmp_path, monkeypatch):
    def unreachable(*args, **kwargs):
        raise OSError("the proxy refused\nto connect")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    if offline_mode:
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    else:
        monkeypatch.setattr(huggingface_hub.HfApi, "repo_info", unreachable)
    repo = tmp_path / "models--tests--tiny"
    (repo / "refs").mkdir(parents=True)
    for revision, commit, name in [("main", "a" * 40, "bert"), ("v2", "b" * 40, "bert-reranker")]:
        shutil.copytree(ENCODERS / name, repo / "snapshots" / commit)
        (repo / "refs" / revision).write_text(commit)
    assert_same_model("tests/tiny", "bert")
    assert_same_model("tests/tiny", "bert-reranker", revision="v2")
    with pytest.raises(ValueError, match=r"^tests/other: no such folder, not in the cache, .*$"):
        Bert.from_pretrained("tests/other")


@pytest.mark.parametrize("name", [name for name in NAMES if name != "roberta-masked"])
def test_saving_gives_back_the_files_of_transformers(name, tmp_path):
    Bert.from_pretrained(ENCODERS / name, dtype="bfloat16").save_pretrained(tmp_path / "new" / "model")
    saved = tmp_path / "new" / "model"
    np.testing.assert_equal(stored_weights(saved), stored_weights(name))
    unset = {"label2id": None}  # transformers leaves it so when it is given only id2label
    assert read(saved / "config.json") | unset == read(f"{name}/config.json") | unset
    assert jax_ops.load(saved).describe() == jax_ops.load(ENCODERS / name).describe()


@pytest.mark.parametrize("name", ["bert-answerer", "roberta-masked", "roberta-classifier", "distilbert-classifier"])
def test_labels_put_a_new_classifier_on_the_stored_layers(name, tmp_path):
    Bert.from_pretrained(ENCODERS / name, labels=["no", "yes"]).save_pretrained(tmp_path)
    assert jax_ops.load(tmp_path).describe()["labels"] == ["no", "yes"]
    assert jax_ops.load(tmp_path).tasks == ("embed", "classify")
    assert "problem_type" not in read(tmp_path / "config.json")
    saved = stored_weights(tmp_path)
    for key, tensor in stored_weights(name).items():
        if ".layer." in key:
            np.testing.assert_array_equal(saved[key], np.float32(tensor))


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_changes_nothing(failure, tmp_path, monkeypatch):
    folder = altered("bert", tmp_path, files={"notes.txt": "mine"})
    model, before = Bert.from_pretrained(ENCODERS / "bert-reranker"), contents(tmp_path)

    def fail_halfway(tensors, path, metadata):
        path.write_bytes(b"half")
        raise failure

    with monkeypatch.context() as patch:
        patch.setattr(safetensors.numpy, "save_file", fail_halfway)
        for target in folder, tmp_path / "new":
            with pytest.raises(type(failure)):
                model.save_pretrained(target)
    assert contents(tmp_path) == before

    model.save_pretrained(folder)
    assert (folder / "notes.txt").read_text() == "mine"
    assert jax_ops.load(folder).describe() == jax_ops.load(ENCODERS / "bert-reranker").describe()
