"""Where one token of each sequence is read, the last layer does less."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jax_ops
from jax_ops import Ragged, models
from tests.fixtures import family_cases as cases

IDS = Ragged.from_list([cases.SEQUENCES[0], [], cases.SEQUENCES[2], cases.SEQUENCES[1][:40]], 80)


@pytest.mark.parametrize(
    "name, format",
    [*((name, None) for name in ["bert", "mpnet", "gte", "bloom", "qwen3-windows", "modernbert"]), ("qwen3", "float8")],
)
@pytest.mark.filterwarnings("ignore:float8 gains no speed")
def test_any_token_equals_that_of_the_whole_call(name, format, tmp_path):
    model = models.from_pretrained(cases.write_checkpoint(tmp_path, name, "base"))
    model = model.quantize(format) if format else model
    whole = jax.jit(lambda model: model(IDS).values)(model)
    pruned = jax.jit(lambda model, rows: model._last_hidden_of(IDS, jnp.zeros_like(IDS.values), rows))
    starts, lengths = np.asarray(IDS.offsets[:-1]), np.asarray(IDS.lengths)
    for rows in starts, starts + lengths // 2, starts + lengths - 1:
        assert_allclose(pruned(model, rows)[lengths > 0], whole[rows][lengths > 0], rtol=0, atol=5e-5)


@pytest.mark.parametrize("pooling, pruned_layers", [("mean", 0), ("cls", 1), ("last", 1)])
def test_embed_runs_the_last_feed_forward_on_those_rows_alone(pooling, pruned_layers, tmp_path):
    model = jax_ops.load(cases.write_checkpoint(tmp_path, "bert", "base"), device="cpu")
    model.embed("w5 " * 60, pooling=pooling)
    runner = model._runner
    [((_, shape), program)] = runner._programs.items()
    text = program.lower(runner._weights, np.zeros((1, shape.size), np.int32)).as_text()
    rows_of_inner = {int(rows) for rows in re.findall(r"tensor<(\d+)x24xf32>", text)} - {16}  # the weight's
    assert rows_of_inner == {shape.tokens, *[shape.sequences] * pruned_layers}
