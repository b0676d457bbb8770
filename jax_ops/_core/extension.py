"""The compiled handlers: registers them with XLA, and says which there are."""

import functools

import jax

from jax_ops import _extension


def target(name: str) -> str:
    """The name of an op's custom call in HLO."""
    return f"jax_ops_{name}"


def _register() -> frozenset[tuple[str, str]]:
    handlers = _extension.handlers()
    for name, platform, entry in handlers:
        jax.ffi.register_ffi_target(target(name), entry, platform=platform)
    return frozenset((name, platform.lower()) for name, platform, _ in handlers)


HANDLERS = _register()
PLATFORMS = frozenset(platform for _, platform in HANDLERS)


@functools.cache
def gpu_capability() -> int:
    """80 for sm_80, and so on. Lowering for CUDA on a machine with no GPU assumes Hopper."""
    try:
        device = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return 90
    return round(10 * float(device.compute_capability))
