"""`jax-ops info`: what this installation has, and what a model can do."""

import argparse
import collections
import importlib.metadata

import jax

from jax_ops._core import extension, gpus
from jax_ops.cli.loading import load_model


def show(options: argparse.Namespace) -> None:
    kinds = collections.Counter(device.device_kind for device in jax.local_devices())
    facts: dict[str, object] = {
        "jax_ops": _version(),
        "jax": jax.__version__,
        "devices": [f"{count} x {kind}" for kind, count in kinds.items()],
        "kernels": _kernels(),
    }
    if options.model is not None:
        facts = facts | {"model": options.model} | load_model(options).describe() | facts
    width = max(map(len, facts)) + 1
    for name, value in facts.items():
        shown = ", ".join(map(str, value)) if isinstance(value, list | tuple) else value
        if shown not in (None, ""):
            print(f"{name + ':':{width}} {shown}")


def _version() -> str:
    try:
        return importlib.metadata.version("jax_ops")
    except importlib.metadata.PackageNotFoundError:
        return "not installed; run from its source"


def _kernels() -> str:
    if "cuda" not in extension.PLATFORMS:
        return "cpu (built without nvcc; for the CUDA kernels, install again with JAX_OPS_NVCC=wheels)"
    if jax.default_backend() != "gpu":
        return 'cpu, cuda (unused: JAX finds no GPU; if there is one, install "jax[cuda13]")'
    if obstacle := gpus.common().obstacle:
        return f"cpu, cuda (unused: {obstacle})"
    return "cpu, cuda"
