"""A script that is written against the release's command keeps working."""

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from tests.compatibility import command
from tests.compatibility.release import differences, recorded

RESULTS, FLAGS, STATUSES = recorded("command"), recorded("flags"), recorded("statuses")


@pytest.fixture(scope="module", autouse=True)
def shared_programs(tmp_path_factory):
    """The runs share a cache of their own, so the command neither fills the user's nor leaves it on for other tests."""
    settings = {
        "jax_compilation_cache_dir": str(tmp_path_factory.mktemp("programs")),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: jax.config.values[name] for name in settings}

    def configure(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    configure(settings)
    with pytest.MonkeyPatch.context() as patch:  # for the runs in other processes
        patch.setenv("JAX_COMPILATION_CACHE_DIR", settings["jax_compilation_cache_dir"])
        yield
    configure(before)


@pytest.mark.parametrize("line", RESULTS)
def test_a_command_line_gives_the_same_status_and_output(line, tmp_path):
    assert differences(command.run(line, tmp_path), RESULTS[line]) == []


@pytest.mark.parametrize("task", FLAGS)
def test_every_flag_and_choice_is_still_taken(task, tmp_path):
    assert [line for line in FLAGS[task] if command.run(line, tmp_path)["status"]] == []


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_gives_the_same_status(name, tmp_path):
    assert command.status_after_signal(name, tmp_path) == STATUSES[name]


def test_a_closed_pipe_gives_the_same_status():
    assert command.status_with_closed_output() == STATUSES["closed output"]
