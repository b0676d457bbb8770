import functools
import importlib.metadata
import os

# Four host devices for the sharding tests, and no GPU memory hoarded by one of several test processes.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Tests mostly wait for the compiler. A flag that XLA does not know ends the process, so one is for a single version.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
    + (" --xla_cpu_use_fusion_emitters=false" if importlib.metadata.version("jaxlib").startswith("0.10.") else ""),
)

import huggingface_hub
import jax
import pytest

from jax_ops import _extension

_extension.poison_results(True)


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, rather than skip, without a CUDA GPU")
    parser.addoption("--shard", metavar="I/N", help="run every N-th test, from the I-th on, counting from 0")


def pytest_configure(config):
    if config.getoption("--require-gpu") and jax.default_backend() != "gpu":
        raise pytest.UsageError("--require-gpu: JAX finds no CUDA GPU")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if shard := config.getoption("--shard"):
        first, step = map(int, shard.split("/"))
        items[:] = items[first::step]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("hub") and (trouble := hub_trouble()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs the Hugging Face hub: {trouble}")


@functools.cache
def hub_trouble():
    try:
        huggingface_hub.model_info("sentence-transformers/all-MiniLM-L6-v2", timeout=60)
    except Exception as error:  # the type differs between versions of the hub's client
        return type(error).__name__
    return None
