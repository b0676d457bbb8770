import os

# Four host devices for the sharding tests, and no GPU memory hoarded by one of several test processes.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")  # tests mostly wait for the compiler

import jax
import pytest

from jax_ops import _extension

_extension.poison_results(True)


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, rather than skip, without a CUDA GPU")


def pytest_configure(config):
    if config.getoption("--require-gpu") and jax.default_backend() != "gpu":
        raise pytest.UsageError("--require-gpu: JAX finds no CUDA GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a CUDA GPU")
