"""The heads for tokens are trained and saved, and Flax's switches for dropout do not pass in silence."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file

from jax_ops import Ragged, models
from tests.fixtures import family_cases as cases
from tests.models.test_families import weights_of

IDS = Ragged.from_list([[0, 7, 3, 9, 2], [0, 3, 2]], capacity=10)


@pytest.mark.parametrize(
    ("head", "method", "own"), [("masked", "logits", "cls.predictions."), ("tokens", "token_logits", "classifier.")]
)
def test_a_head_for_tokens_learns_and_is_saved(head, method, own, tmp_path):
    options = {"head": "masked"} if head == "masked" else {}
    model = models.from_pretrained(cases.write_checkpoint(tmp_path / "start", "bert", head), **options)

    @jax.jit
    @jax.value_and_grad
    def loss(model):
        logits = getattr(model, method)(model(IDS)).values
        return optax.softmax_cross_entropy_with_integer_labels(logits, IDS.values % 3)[:8].mean()

    first, _ = loss(model)
    for _ in range(20):
        model = jax.tree.map(lambda weight, slope: np.asarray(weight) - 0.1 * np.asarray(slope), model, loss(model)[1])
    assert loss(model)[0] < first / 3

    model.save_pretrained(tmp_path / "end")
    before, after = (load_file(tmp_path / folder / "model.safetensors") for folder in ("start", "end"))
    changed = [(before[name] != after[name]).any() for name in before if name.startswith(own)]
    assert len(changed) >= 2 and all(changed)
    again = models.from_pretrained(tmp_path / "end", **options)
    np.testing.assert_equal(jax.device_get(weights_of(again)), weights_of(model))


SWITCHES = {
    "train": lambda model: model.train(),
    "eval": lambda model: model.eval(),
    "train of an outer module": lambda model: nnx.Sequential(model).train(),
    "set_attributes": lambda model: model.set_attributes(deterministic=False),
    "view": lambda model: nnx.view(model, deterministic=True),
}


@pytest.mark.parametrize("switch", SWITCHES)
def test_a_switch_for_dropout_warns_and_changes_nothing(switch, tmp_path):
    if switch == "view" and not hasattr(nnx, "view"):
        pytest.skip("this Flax has no nnx.view")
    model = models.from_pretrained(cases.write_checkpoint(tmp_path, "bert"))
    structure = jax.tree.structure(model)
    with pytest.warns(UserWarning, match="dropout_key"):
        SWITCHES[switch](model)
    assert jax.tree.structure(model) == structure
