"""Devices by name."""

import jax


def find_device(device: object) -> jax.Device | None:
    """From a device, or from a platform with an optional place among its local devices, as in "cuda:1"."""
    if device is None or isinstance(device, jax.Device):
        return device
    if not isinstance(device, str):
        raise TypeError(f'device must be a jax.Device or a name such as "cpu" or "cuda:1", got {device!r:.60}')
    platform, colon, place = device.partition(":")
    try:
        return _by_place(platform)[place if colon else "0"]
    except (RuntimeError, KeyError):
        known = dict.fromkeys(map(device_name, [*jax.local_devices(), *jax.local_devices(backend="cpu")]))
        raise ValueError(f"there is no device {device!r}, only {', '.join(known)}") from None


def device_name(device: jax.Device) -> str:
    """What `find_device` finds it by."""
    return f"{device.platform}:{jax.local_devices(backend=device.platform).index(device)}"


def _by_place(platform: str) -> dict[str, jax.Device]:
    devices = jax.local_devices(backend=platform) if platform else []  # JAX takes "" for the default one
    return {str(place): device for place, device in enumerate(devices)}
