"""What the release stored opens whole, and gives the results that it gave there."""

import functools

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from tests.compatibility import models
from tests.compatibility.release import STATES, differences, recorded

MODULES, TASKS = recorded("modules"), recorded("tasks")

loaded = functools.cache(models.load_module)


def blank(name):
    """The module with none of its weights left, which shares the compiled program of the loaded one."""
    return jax.tree.map(lambda weight: jax.device_put(np.full(weight.shape, np.nan, weight.dtype)), loaded(name))


def restored(name, arrays):
    module = blank(name)
    for path, variable in models.flat_state(module).items():
        variable.set_value(jax.device_put(arrays[path]))
    return module


def stored_state(name):
    return safetensors.numpy.load_file(STATES / f"{name}.safetensors")


def changed_results(name, module):
    return differences(models.module_results(name, module), MODULES[name]["results"])


@pytest.mark.parametrize("name", MODULES)
def test_a_saved_checkpoint_gives_the_same_module(name):
    assert differences(models.module_settings(loaded(name)), MODULES[name]["settings"]) == []
    assert changed_results(name, loaded(name)) == []


@pytest.mark.filterwarnings("ignore:.*truncated")
@pytest.mark.parametrize("name", TASKS)
def test_a_saved_checkpoint_gives_the_same_results_of_its_task(name):
    assert differences(models.task_results(name), TASKS[name]) == []


@pytest.mark.parametrize("name", MODULES)
def test_the_state_keeps_its_paths_shapes_and_types(name):
    """Nor may it gain a path, because an old state would have nothing to restore there."""
    assert models.state_layout(loaded(name)) == MODULES[name]["state"]
    if "new_state" in MODULES[name]:
        assert models.new_state_layout(name) == MODULES[name]["new_state"]


@pytest.mark.parametrize("name", MODULES)
def test_a_stored_state_gives_the_same_results(name):
    assert changed_results(name, restored(name, stored_state(name))) == []


def test_orbax_restores_what_it_stored_for_the_release():
    orbax = pytest.importorskip("orbax.checkpoint")
    name = "bert-classifier"
    graph, state = nnx.split(blank(name))
    with orbax.StandardCheckpointer() as checkpointer:
        state = checkpointer.restore((STATES / f"{name}.orbax").resolve(), state)
    assert changed_results(name, nnx.merge(graph, state)) == []


@pytest.mark.parametrize(
    "name, path, rearrange",
    [
        ("gpt2", "layers/1/attention_out/weight", lambda weight: weight.T),
        ("llama", "layers/0/up/weight", lambda weight: np.roll(weight, len(weight) // 2, axis=0)),
        ("roberta", "embeddings/positions", lambda weight: np.roll(weight, -2, axis=0)),
    ],
)
def test_another_layout_of_the_same_shape_is_caught(name, path, rearrange):
    arrays = stored_state(name)
    assert changed_results(name, restored(name, arrays | {path: rearrange(arrays[path])}))


def test_results_may_gain_fields_and_round_differently_but_not_change():
    then = {"ids": [1, 2], "score": 0.5}
    assert differences({"ids": [1, 2], "score": 0.50001, "new": None}, then) == []
    for change in {"ids": [1]}, {"ids": [1, 3]}, {"ids": [1.0, 2.0]}, {"score": 0.501}, {"score": float("nan")}:
        assert differences(then | change, then)
    assert differences({"ids": [1, 2]}, then) == ["result.score is gone"]
