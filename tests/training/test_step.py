"""One training step: it equals transformers', on one device and on four, and no device sees another's tokens."""

import json
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from finetune import make_step, place_batch
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors import safe_open
from safetensors.numpy import load_file

from jax_ops.models import Bert, pack_for_devices
from tests.core.test_sharding import MOVES_DATA

FIXTURES = Path(__file__).parents[1] / "fixtures"


def assert_same_weights(folder, expected_file):
    weights, expected = load_file(folder / "model.safetensors"), load_file(expected_file)
    assert weights.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(weights[name], expected[name], rtol=0, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    "name, devices", [("bert-classifier", 1), ("distilbert-classifier", 1), ("bert-classifier", 4)]
)
def test_sgd_step_equals_transformers(name, devices, tmp_path):
    expected = FIXTURES / "sgd_steps" / f"{name}.safetensors"
    with safe_open(expected, "numpy") as file:
        example = json.loads(file.metadata()["batch"])
    mesh, sgd = Mesh(jax.devices()[:1] if devices == 1 else jax.devices("cpu"), ("data",)), optax.sgd(1.0)
    assert mesh.size == devices
    model = Bert.from_pretrained(FIXTURES / "encoders" / name)
    model.embeddings = jax.tree.map(lambda x: x * example["table_scale"] if x.ndim == 2 else x, model.embeddings)
    model = jax.device_put(model, NamedSharding(mesh, P()))
    packed = pack_for_devices(example["sequences"], devices, capacity=150, max_sequences=7)
    batch = place_batch(mesh, *packed, np.array(example["classes"]))

    args = model, sgd.init(model), batch, None
    step = make_step(mesh, sgd).lower(*args).compile()
    for kernel in ("varlen_attention_qkv", "bert_add_norm", "bert_embedding"):
        assert f"jax_ops_{kernel}_backward" in step.as_text()
    assert not MOVES_DATA.search(step.as_text())
    model, _, loss = step(*args)
    model.save_pretrained(tmp_path)
    assert loss == pytest.approx(example["loss"], abs=1e-5)
    assert_same_weights(tmp_path, expected)
