"""In RoBERTa and XLM-R the pad id takes up no position, even as a real token."""

from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import jax_ops
from jax_ops import Ragged
from jax_ops.models import Bert
from tests.fixtures.encoder_files import ENCODERS

EXPECTED = dict(np.load(Path(__file__).parents[1] / "fixtures" / "pad_ids.npz"))
SEQUENCES = np.split(EXPECTED["ids"], np.cumsum(EXPECTED["lengths"])[:-1])
TOKENS = len(EXPECTED["ids"])

call = jax.jit(lambda model, *inputs: model(*inputs))


@pytest.mark.parametrize("name", ["roberta-masked", "xlm-roberta-reranker"])
def test_packed_and_padded_calls_equal_transformers(name):
    model = Bert.from_pretrained(ENCODERS / name)
    packed = call(model, Ragged.from_list([*SEQUENCES[:2], [], *SEQUENCES[2:]], capacity=24))
    assert_allclose(packed.values[:TOKENS], EXPECTED[name], atol=2e-5, rtol=0)

    padded = np.full((len(SEQUENCES), 9), -7)
    for row, (start, ids) in enumerate(zip([0, 6, 2, 8, 0], SEQUENCES, strict=True)):
        padded[row, start : start + len(ids)] = ids
    assert_allclose(np.asarray(call(model, padded, padded >= 0))[padded >= 0], EXPECTED[name], atol=2e-5, rtol=0)


def test_the_count_runs_across_the_shards_of_packed_ids():
    model, ids = Bert.from_pretrained(ENCODERS / "roberta-masked"), Ragged.from_list(SEQUENCES, capacity=24)
    mesh = jax.make_mesh((min(2, jax.device_count()),), ("data",), (AxisType.Explicit,))
    values = jax.device_put(ids.values, NamedSharding(mesh, PartitionSpec("data")))
    with jax.set_mesh(mesh):
        hidden = call(model, Ragged(values, ids.offsets, ids.max_len))
    assert_allclose(np.asarray(hidden.values)[:TOKENS], EXPECTED["roberta-masked"], atol=2e-5, rtol=0)


@pytest.mark.hub
def test_a_text_with_the_pad_token_embeds_as_in_transformers():
    model = jax_ops.load(str(EXPECTED["hub"]), dtype="float32")
    assert_allclose(model.embed(str(EXPECTED["text"])), EXPECTED["embedding"], atol=1e-4, rtol=0)
