"""The encoder tasks against transformers and sentence-transformers."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jax_ops
from jax_ops.models import Bert
from tests.fixtures.encoder_files import ENCODERS, NAMES, PAIRS, TEXTS, altered, expected, loaded, read

pytestmark = pytest.mark.filterwarnings("ignore:.* truncated to")

TASKS = ("embed", "rerank", "answer", "classify")


def check_task(model, task, want):
    if task == "embed":
        got = model.embed(TEXTS)
        assert got.dtype == np.float32
        assert_allclose(got, want, atol=1e-5, rtol=0)
    elif task == "rerank":
        assert_allclose(model.rerank(*zip(*PAIRS, strict=True)), want, atol=1e-4, rtol=0)
    elif task == "answer":
        for got, answer in zip(model.answer(*zip(*PAIRS[:-1], strict=True)), want, strict=True):
            assert dataclasses.asdict(got) == answer | {"score": pytest.approx(answer["score"], rel=1e-3)}
    else:
        for got, probabilities in zip(model.classify(TEXTS), want, strict=True):
            assert got.probabilities == pytest.approx(probabilities, rel=1e-3)
            assert got.label == max(probabilities, key=probabilities.get)


@pytest.mark.parametrize("name", NAMES)
def test_tiny_checkpoints(name):
    (task,) = set(TASKS) & set(want := expected(name))
    assert set(loaded(name).tasks) == {"embed", "tag" if name.endswith("tagger") else task}
    assert [ids.tolist() for ids in loaded(name).tokenize(TEXTS)] == want["ids"]
    check_task(loaded(name), task, want[task])


@pytest.mark.hub
@pytest.mark.parametrize("task", TASKS)
def test_real_models(task):
    record = read("hub.json")[task]
    check_task(jax_ops.load(record["model"], dtype="float32"), task, record["results"])


@pytest.mark.gpu
def test_the_default_on_a_gpu_is_bfloat16():
    model = jax_ops.load(ENCODERS / "bert")
    assert model.describe()["dtype"] == "bfloat16"
    assert (model.embed(TEXTS) * expected("bert")["embed"]).sum(1).min() > 0.999


def test_options_of_embed():
    model, ids = loaded("bert"), loaded("bert").tokenize("the " + TEXTS[0], max_length=6)
    hidden = np.asarray(Bert.from_pretrained(ENCODERS / "bert")(ids[None]))[0]
    assert len(hidden) == 6
    for pooling, want in {"mean": hidden.mean(0), "cls": hidden[0], "max": hidden.max(0)}.items():
        got = model.embed(TEXTS[0], prefix="the ", max_length=6, pooling=pooling, normalize=False)
        assert_allclose(got, want, atol=1e-5)


def test_the_older_files_of_sentence_transformers_set_the_defaults(tmp_path):
    kinds = {"Transformer": "", "Pooling": "1_Pooling"}
    files = {
        "modules.json": [
            {"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in kinds.items()
        ],
        "1_Pooling/config.json": '{"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}',
        "sentence_bert_config.json": {"max_seq_length": 6, "do_lower_case": True},
        "tokenizer_config.json": {"do_lower_case": False},
        "config_sentence_transformers.json": {"prompts": {"query": "the "}, "default_prompt_name": "query"},
    }
    got = jax_ops.load(altered("bert", tmp_path, files=files), dtype="float32").embed(TEXTS[0])
    assert_allclose(got, loaded("bert").embed(TEXTS[0], "the ", 6, "cls", False), atol=1e-6)


def test_a_checkpoint_that_says_nothing_pools_by_the_mean():
    assert loaded("bert-tagger").describe().items() >= {"pooling": "mean", "normalize": False, "max_length": 64}.items()


def test_a_task_without_a_head_lists_those_with_one():
    model = loaded("bert-reranker")
    for refused in (
        lambda: model.classify("a"),
        lambda: model.answer("a", "b"),
        lambda: model.generate("a"),
        lambda: model.stream("classify", []),
    ):
        with pytest.raises(ValueError, match=r"bert-reranker cannot \w+: its tasks are embed, rerank$"):
            refused()
