"""Models from the hub, and from a cache that another library has filled in part."""

import json
import warnings

import huggingface_hub
import jax
import numpy as np
import pytest

import jax_ops
from jax_ops.models import Bert, Gpt2
from tests.checkpoint.mock_hub import REPO, MockHub, add_dense_module, shard
from tests.fixtures import decoder_files
from tests.fixtures.encoder_files import ENCODERS, altered

AUTO_MODEL = ("config.json", "model.safetensors")
TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
AUTO_CLASSES = (*AUTO_MODEL, *TOKENIZER, "chat_template.jinja")
MODULES = ("modules.json", "1_Pooling/config.json")
SENTENCE = (*MODULES, "sentence_bert_config.json", "config_sentence_transformers.json")
BERT, GPT2 = ENCODERS / "bert", decoder_files.FOLDER / "gpt2"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return MockHub(tmp_path / "cache", monkeypatch)


def go_offline(hub, folder, cached):
    hub.publish(folder)
    hub.fill_cache(*cached)
    hub.online = False


def warnings_of(function, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*arguments)
    return [str(warning.message) for warning in caught if warning.category is UserWarning]


def assert_same_weights(model, folder):
    leaves = lambda model: [np.asarray(leaf) for leaf in jax.tree.leaves(model)]
    np.testing.assert_equal(leaves(model), leaves(type(model).from_pretrained(folder)))


def but(names, left_out):
    return [name for name in names if name != left_out]


@pytest.mark.parametrize(
    "folder, cached, gap",
    [
        (BERT, AUTO_CLASSES, "modules.json"),
        (ENCODERS / "bert-reranker", AUTO_CLASSES, "modules.json"),
        (BERT, [*AUTO_CLASSES, *SENTENCE], "sentence_bert_config.json"),
        (BERT, [*AUTO_CLASSES, *SENTENCE], "config_sentence_transformers.json"),
        (ENCODERS / "bert-classifier", [*AUTO_MODEL, "tokenizer.json"], "tokenizer_config.json"),
        (ENCODERS / "bert-classifier", AUTO_CLASSES, "added_tokens.json"),
        (GPT2, AUTO_CLASSES, "generation_config.json"),
    ],
)
def test_a_file_that_the_cache_does_not_know_of_is_one_warning(folder, cached, gap, hub):
    go_offline(hub, folder, but(cached, gap))
    [message] = warnings_of(jax_ops.load, REPO)
    assert message.startswith(f"{REPO}: {gap} is not in the cache")


@pytest.mark.parametrize(
    "load, folder, cached",
    [
        pytest.param(jax_ops.load, BERT, [*AUTO_CLASSES, *SENTENCE], id="filled by sentence-transformers"),
        pytest.param(jax_ops.load, ENCODERS / "roberta-masked", [*AUTO_CLASSES, "modules.json"], id="marked absent"),
        pytest.param(jax_ops.load, ENCODERS / "bert-classifier", AUTO_CLASSES, id="a classifier"),
        pytest.param(jax_ops.load, ENCODERS / "bert-answerer", AUTO_CLASSES, id="an answerer"),
        pytest.param(jax_ops.load, GPT2, [*AUTO_MODEL, *TOKENIZER, "generation_config.json"], id="a generator"),
        pytest.param(Bert.from_pretrained, BERT, AUTO_MODEL, id="the module alone"),
    ],
)
def test_a_file_that_cannot_matter_is_no_warning(load, folder, cached, hub):
    go_offline(hub, folder, cached)
    assert warnings_of(load, REPO) == []


@pytest.mark.parametrize("folder", [BERT, ENCODERS / "roberta-masked"])
def test_one_load_with_a_network_ends_the_warnings(folder, hub):
    hub.publish(folder)
    hub.fill_cache(*AUTO_CLASSES)
    for hub.online in True, False:
        assert warnings_of(jax_ops.load, REPO) == []
        assert jax_ops.load(REPO).describe() == jax_ops.load(folder).describe()


def test_a_file_that_the_repository_is_known_to_have_stops_only_those_who_need_it(hub):
    hub.publish(BERT)
    huggingface_hub.snapshot_download(REPO, allow_patterns=list(AUTO_CLASSES))
    hub.online = False
    assert_same_weights(Bert.from_pretrained(REPO), BERT)
    with pytest.raises(ValueError, match=r"modules\.json is not in the cache, and the download failed: .*down$"):
        jax_ops.load(REPO)


def test_weights_that_are_not_in_the_cache_are_not_called_absent(hub):
    go_offline(hub, BERT, ["config.json"])
    with pytest.raises(ValueError, match=r"model\.safetensors is not in the cache"):
        Bert.from_pretrained(REPO)


def test_saving_from_a_partial_cache_tells_what_the_copy_may_lack(hub, tmp_path):
    go_offline(hub, BERT, AUTO_CLASSES)
    with pytest.warns(UserWarning, match=r"saved without modules\.json,"):
        Bert.from_pretrained(REPO).save_pretrained(tmp_path / "saved")


@pytest.mark.parametrize("index", ["lost shards", "old shards", "broken"])
def test_a_single_file_counts_before_a_stale_index(index, hub, tmp_path):
    folder = shard(altered("bert", tmp_path, weights=lambda weights: {key: -w for key, w in weights.items()}))
    (folder / "model.safetensors").write_bytes((BERT / "model.safetensors").read_bytes())
    if index == "lost shards":
        (folder / "model-00001-of-00002.safetensors").unlink()
    if index == "broken":
        (folder / "model.safetensors.index.json").write_text("{}")
    hub.publish(folder)
    assert_same_weights(Bert.from_pretrained(REPO), BERT)
    assert not [name for name in hub.downloads if name.startswith("model-")]


def test_shards_are_downloaded_and_then_load_offline(hub, tmp_path):
    hub.publish(shard(decoder_files.copy("gpt2", tmp_path / "gpt2")))
    for hub.online in True, False:
        assert_same_weights(Gpt2.from_pretrained(REPO), GPT2)


@pytest.mark.parametrize("weights", [["model.safetensors", "pytorch_model.bin"], ["pytorch_model.bin"]])
def test_the_weights_of_a_module_are_downloaded_and_saved(weights, hub, tmp_path):
    folder = add_dense_module(altered("bert", tmp_path), "projection", weights)
    hub.publish(folder)
    assert warnings_of(Bert.from_pretrained(REPO).save_pretrained, tmp_path / "saved") == []
    saved = {path.name: path.read_bytes() for path in (tmp_path / "saved" / "projection").iterdir()}
    assert saved == {name: (folder / "projection" / name).read_bytes() for name in ("config.json", weights[0])}
    assert [name for name in hub.downloads if name.startswith("projection/p")] == [
        f"projection/{name}" for name in weights[:1] if name.endswith(".bin")
    ]


def test_an_older_name_of_the_sentence_config_is_downloaded_saved_and_replaced(hub, tmp_path):
    older, saved = "sentence_xlm-roberta_config.json", tmp_path / "saved"
    hub.publish(altered("bert", tmp_path, files={"sentence_bert_config.json": None, older: {"max_seq_length": 9}}))
    Bert.from_pretrained(REPO).save_pretrained(saved)
    assert json.loads((saved / older).read_text()) == {"max_seq_length": 9}
    Bert.from_pretrained(ENCODERS / "bert-reranker").save_pretrained(saved)
    assert not (saved / older).exists()
