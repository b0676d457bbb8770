import os
import socket
import subprocess
import sys

import multi_host
import numpy as np
from safetensors.numpy import load_file

from tests.training.test_step import FIXTURES, assert_same_weights

MODEL = FIXTURES / "encoders" / "bert-classifier"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_two_processes_give_the_results_of_one(tmp_path):
    def start(name, devices, *options):
        environment = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
        environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": ":".join(sys.path)}
        command = [sys.executable, multi_host.__file__, MODEL, "--output", tmp_path / name, *options]
        return subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    cluster = ["--coordinator", f"127.0.0.1:{free_port()}", "--processes", "2"]
    processes = [start("one", 1), *(start("two", 2, *cluster, "--process-id", str(i)) for i in range(2))]
    try:
        outputs = [process.communicate(timeout=400)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0, 0], outputs
    assert "processes: 1, devices: 1" in outputs[0] and "processes: 2, devices: 4" in outputs[1]

    np.testing.assert_allclose(*(np.load(tmp_path / name / "embeddings.npy") for name in ("one", "two")), atol=1e-5)
    assert_same_weights(tmp_path / "two", tmp_path / "one" / "model.safetensors")
    assert load_file(tmp_path / "two" / "model.safetensors")["classifier.bias"].all()  # it began at zero
