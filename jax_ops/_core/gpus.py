"""What the GPUs that a program is meant for can run."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax

from jax_ops._core import extension

AMPERE, HOPPER = 80, 90


class Gpu(NamedTuple):
    capability: int  # 80 for sm_80, and so on
    obstacle: str | None = None  # why our kernels cannot run on it, with the remedy if there is one


@functools.cache
def describe(device: jax.Device) -> Gpu | None:
    """None for a device that is no CUDA GPU."""
    if device.platform != "gpu" or "." not in device.compute_capability:  # AMD's reads like "gfx942"
        return None
    capability = round(10 * float(device.compute_capability))
    return Gpu(capability, _obstacle(device, capability))


def common(devices: Iterable[jax.Device] = ()) -> Gpu:
    """What all of `devices` can run; without a GPU among them, all local ones; without any, a Hopper."""
    found = _describe_local(devices) or _describe_local(jax.local_devices())
    if not found:  # lowering for CUDA on a machine that has none
        return Gpu(HOPPER, None if "cuda" in extension.PLATFORMS else _NOT_BUILT)
    # Hopper's own instructions run on no other GPU, not even on a later one.
    capabilities = {gpu.capability for gpu in found}
    capability = min(capabilities) if len(capabilities) == 1 else min(*capabilities, AMPERE)
    return Gpu(capability, next((gpu.obstacle for gpu in found if gpu.obstacle), None))


def run_kernels(devices: Iterable[jax.Device]) -> bool:
    """Whether these are all GPUs, on which our kernels run."""
    return all(gpu is not None and not gpu.obstacle for gpu in map(describe, devices))


def _describe_local(devices: Iterable[jax.Device]) -> list[Gpu]:
    local = (device for device in devices if device.process_index == jax.process_index())
    return [gpu for gpu in map(describe, local) if gpu is not None]


_NOT_BUILT = "jax_ops was built without its CUDA kernels; install it again with JAX_OPS_NVCC=wheels"


def _obstacle(device: jax.Device, capability: int) -> str | None:
    if capability < AMPERE:
        return f"the CUDA kernels need sm_80 (Ampere) or later, and the {device.device_kind} is sm_{capability}"
    if "cuda" not in extension.PLATFORMS:
        return _NOT_BUILT
    probe = extension.probe_cuda(device.local_hardware_id)
    if not probe.error:
        return None
    if probe.error == "cudaErrorNoKernelImageForDevice":
        return (
            f"the CUDA kernels were not built for sm_{capability};"
            f" install jax_ops again with CMAKE_ARGS=-DCMAKE_CUDA_ARCHITECTURES={capability}"
        )
    driver, built_with = _version(probe.driver_version), _version(probe.runtime_version)
    problem = f"the NVIDIA driver, which is for CUDA {driver}, cannot load kernels built with CUDA {built_with}"
    if probe.driver_version >= probe.runtime_version:
        return f"{problem} ({probe.error})"
    return f"{problem}; update the driver, or install jax_ops again with the nvcc of CUDA {driver}"


def _version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"
