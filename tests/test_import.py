"""`import jax_ops` is cheap, and leaves the choice of devices to the user."""

import subprocess
import sys
from pathlib import Path

PROBE = """
import sys, jax, jax_ops
assert not {"flax", "tokenizers", "huggingface_hub", "safetensors", "torch"} & sys.modules.keys()
jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started
assert len(jax.devices("cpu")) == 3
"""


def test_import_starts_no_backend_and_loads_no_model_library():
    subprocess.run([sys.executable, "-c", PROBE], check=True, cwd=Path(__file__).parents[1])
