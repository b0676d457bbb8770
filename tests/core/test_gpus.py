"""GPUs and drivers that cannot run the kernels, as mocks; and a launch that fails, on a real one."""

import contextlib
import math
import re
import subprocess
import sys
import types
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
from flax import nnx

import jax_ops
from jax_ops._core import extension, gpus, lowering
from jax_ops.cli import main
from jax_ops.engine.packing import as_ids
from jax_ops.models import Bert
from jax_ops.text.runner import Runner
from jax_ops.text.tasks.embed import Embedding
from tests.fixtures.encoder_files import ENCODERS

needs_cuda_build = pytest.mark.skipif("cuda" not in extension.PLATFORMS, reason="built without CUDA")


class Device(NamedTuple):
    device_kind: str
    compute_capability: str
    platform: str = "gpu"
    local_hardware_id: int = 0
    process_index: int = 0


T4, A100, H100 = Device("Tesla T4", "7.5"), Device("NVIDIA A100", "8.0"), Device("NVIDIA H100", "9.0")
HOSTS = jax.devices("cpu")


@pytest.fixture
def install(monkeypatch):
    """Makes the first host devices pass for these GPUs, under a driver that answers the probe with `error`."""

    def install(*mocks, error="", driver=13000):
        describe, stand_ins = gpus.describe.__wrapped__, dict(zip(HOSTS, mocks, strict=False))
        probe = types.SimpleNamespace(error=error, runtime_version=13000, driver_version=driver)
        monkeypatch.setattr(extension, "probe_cuda", lambda ordinal: probe)
        monkeypatch.setattr(gpus, "describe", lambda device: describe(stand_ins.get(device, device)))
        monkeypatch.setattr(jax, "local_devices", lambda: list(mocks))
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")

    lowering._warn_of_references.cache_clear()
    with jax.default_device(HOSTS[0]):
        yield install
    lowering._warn_of_references.cache_clear()


@contextlib.contextmanager
def recorded_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield caught


def handlers_called(device=HOSTS[0], implementation=None):
    """By a program of a Hopper-only op and one for any GPU, lowered for CUDA."""

    def program(x, weight):
        x = jax_ops.bert_linear_residual(x, x[:768], weight, x, implementation=implementation)
        return jax_ops.bert_add_norm(x, x, weight, weight, implementation=implementation)

    placed = {"dtype": "bfloat16", "sharding": jax.sharding.SingleDeviceSharding(device)}
    traced = jax.jit(program).trace(jax.ShapeDtypeStruct((4096, 768), **placed), jax.ShapeDtypeStruct((768,), **placed))
    return re.findall(r"custom_call @jax_ops_(\w+)", traced.lower(lowering_platforms=("cuda",)).as_text())


OBSTACLES = {
    "an old GPU": (T4, {}, r"need sm_80 \(Ampere\) or later, and the Tesla T4 is sm_75"),
    "an old driver": (
        H100,
        {"error": "cudaErrorInsufficientDriver", "driver": 12040},
        r"driver, which is for CUDA 12\.4, cannot load kernels built with CUDA 13\.0; update the driver, or .* 12\.4",
    ),
    "PTX that is newer than the driver": (
        Device("NVIDIA B200", "10.0"),
        {"error": "cudaErrorUnsupportedPtxVersion", "driver": 12080},
        r"driver, which is for CUDA 12\.8, .* update the driver",
    ),
    "a build for another GPU": (
        A100,
        {"error": "cudaErrorNoKernelImageForDevice"},
        "not built for sm_80; install jax_ops again with CMAKE_ARGS=-DCMAKE_CUDA_ARCHITECTURES=80",
    ),
}


@needs_cuda_build
@pytest.mark.parametrize("name", OBSTACLES)
def test_what_keeps_the_kernels_from_running_is_one_line_wherever_it_shows(name, install, capsys):
    device, driver, line = OBSTACLES[name]
    install(device, **driver)
    with recorded_warnings() as caught:
        assert handlers_called() == handlers_called() == []
    assert [bool(re.fullmatch(f".*slower jnp references, because .*{line}.*", str(w.message))) for w in caught] == [
        True
    ]
    with pytest.raises(NotImplementedError, match=line):
        handlers_called(implementation="kernel")
    assert main(["info"]) == 0
    assert re.search(rf"kernels: +cpu, cuda \(unused: .*{line}", capsys.readouterr().out)


@needs_cuda_build
def test_of_several_kinds_of_gpu_the_one_in_use_decides(install):
    install(A100, H100, T4)
    with recorded_warnings() as caught:
        assert [len(handlers_called(device)) for device in HOSTS[:2]] == [1, 2]
        assert not caught
        assert handlers_called(HOSTS[2]) == [] and len(caught) == 1


@needs_cuda_build
@pytest.mark.parametrize("device, dtype, budget", [(T4, "float32", 2048), (A100, "bfloat16", 33792)])
def test_load_picks_a_type_and_a_budget_that_suit_the_gpu(device, dtype, budget, install):
    install(device)
    facts = jax_ops.load(ENCODERS / "bert").describe()
    assert (facts["dtype"], facts["max_batch_tokens"]) == (dtype, budget)


@pytest.mark.filterwarnings("ignore:this GPU runs the slower")
@pytest.mark.parametrize("lengths", [[500, 500], [2] * 1000, [512, *[3] * 500]], ids=["long", "short", "mixed"])
def test_on_the_twins_no_array_outgrows_a_small_gpu(lengths, install, monkeypatch):
    """With the heads and the length limit of bert-base, which decide the size of the padded scores."""
    install(T4)
    config = {"vocab_size": 8, "hidden_size": 48, "num_attention_heads": 12, "num_hidden_layers": 1}
    runner, sizes = Runner(Bert(config | {"intermediate_size": 8}, rngs=nnx.Rngs(0)), 0, None), []
    make_program = runner._program

    def measuring(head, shape):
        def measure(weights, buffers):
            lowered = make_program(head, shape).trace(weights, buffers).lower(lowering_platforms=("cuda",))
            for axes in re.findall(r"tensor<((?:\d+x)+)f32>", lowered.as_text()):
                sizes.append(4 * math.prod(map(int, axes.split("x")[:-1])))
            return jax.device_put(np.zeros((1, shape.sequences, 48), "f4"))

        return measure

    monkeypatch.setattr(runner, "_program", measuring)
    rows = [(as_ids([1] * length), length) for length in lengths]
    assert sum(map(len, runner.run(Embedding("mean", True), [rows], 512))) == len(lengths)
    assert 12 * 512**2 < max(sizes) < 1e9


@pytest.mark.gpu
def test_after_a_failed_launch_nothing_passes_for_a_result():
    """In a process of its own, whose GPU is halted in the end."""
    script = [sys.executable, "-m", "tests.core.failed_launch"]
    done = subprocess.run(script, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True)
    before, failed, *after = done.stdout.split()
    assert (before, failed) == ("right", "error") and len(after) == 3 and "wrong" not in after
    assert "add_norm: CUDA: invalid" in done.stderr
