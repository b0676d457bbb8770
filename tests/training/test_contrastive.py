import argparse
import csv
import functools
import re

import contrastive
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from finetune import make_step, place_batch
from flax import nnx
from jax.sharding import Mesh
from numpy.testing import assert_allclose

import jax_ops
from jax_ops import Ragged, models
from tests.training.test_step import FIXTURES

MODEL = FIXTURES / "encoders" / "bert"
PEOPLE, DEEDS = ["miller", "pilot", "nurse"], ["counted", "sorted", "packed", "mended"]
TIMES = ["at noon", "before the rain", "twice"]


def write_pairs(path, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([("query", "passage"), *rows])
    return str(path)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """The passages stand in another order, among words that say nothing."""
    cases = [(who, did, when) for who in PEOPLE for did in DEEDS for when in TIMES]
    rows = [(f"{when} {did} {who}", f"It is the {who}, and it is {did}, and it is {when}") for who, did, when in cases]
    return write_pairs(tmp_path_factory.mktemp("pairs") / "pairs.csv", rows)


def test_improves_held_out_retrieval_and_saves_an_embedder(pairs, tmp_path, capsys):
    settings = ["--epochs", "40", "--learning-rate", "3e-3", "--batch-tokens", "400", "--held-out", "0.3"]
    contrastive.main([str(MODEL), pairs, str(tmp_path), *settings])
    before, after = map(float, re.findall(r"MRR ([\d.]+) \(11 held-out queries", capsys.readouterr().out))
    assert after > before + 0.2

    assert jax_ops.load(tmp_path).describe() == jax_ops.load(MODEL).describe()
    for name in "modules.json", "1_Pooling/config.json", "sentence_bert_config.json":
        assert (tmp_path / name).read_bytes() == (MODEL / name).read_bytes()


class Table(nnx.Module):
    """Stands in for a model: a token's hidden state is a row."""

    def __init__(self, rows):
        self.rows = nnx.Param(rows)

    def __call__(self, ids, dropout_key):
        return Ragged(self.rows[...][ids.values], ids.offsets, ids.max_len)


def test_a_step_on_four_devices_is_that_of_the_whole_batch():
    rows, numbers = np.random.default_rng(0).standard_normal((10, 6), np.float32), np.array([0, 1, 2, 1, 3])

    def whole_batch(rows):
        queries, passages = jnp.split(rows / jnp.linalg.norm(rows, axis=1, keepdims=True), 2)
        chances = jax.nn.softmax(20 * jnp.inner(queries, passages, precision="highest"))
        return -jnp.log(chances.sum(axis=1, where=numbers[:, None] == numbers)).mean()

    mesh, sgd = Mesh(jax.devices("cpu"), ("data",)), optax.sgd(1.0)
    packed = models.pack_for_devices(np.arange(10)[:, None], mesh.size, capacity=5, max_sequences=4)
    step = make_step(mesh, sgd, functools.partial(contrastive.contrastive_losses, "mean"))
    table, _, loss = step(
        Table(rows), sgd.init(rows), place_batch(mesh, *packed, contrastive.pair_targets(numbers)), None
    )
    want, gradient = jax.jit(jax.value_and_grad(whole_batch))(rows)
    assert loss == pytest.approx(float(want), abs=1e-4)
    assert_allclose(rows - table.rows[...], gradient, atol=1e-4)


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        ("encoders/bert", ["--held-out", "0.01"], "two passages or more on each side, of these 36"),
        ("encoders/bert", ["--query-column", "ask"], "no field 'ask'.*--query-column or --passage-column"),
        ("tasks/qwen3-embedder", [], "has the prompts query, passage: give their texts as --query-prompt"),
        ("tasks/bert-dense", ["--query-prompt", "", "--passage-prompt", ""], "but the model has a Dense module"),
    ],
)
def test_what_cannot_be_trained_is_one_clear_line(model, flags, message, pairs, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        contrastive.main([str(FIXTURES / model), pairs, str(tmp_path / "out"), *flags])
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(message, line) and not (tmp_path / "out").exists()


def test_prompts_are_trained_with_the_texts():
    model, texts = models.from_pretrained(FIXTURES / "tasks" / "qwen3-embedder"), np.array(["the nurse"], object)
    options = argparse.Namespace(query_prompt="where is ", passage_prompt="", max_length=None)
    ([query], [passage]), pooling = contrastive.tokenize(model, texts, texts, options)
    want = jax_ops.load(model).tokenize(["where is the nurse", "the nurse"])
    np.testing.assert_equal([query, passage, pooling], [*want, "last"])
