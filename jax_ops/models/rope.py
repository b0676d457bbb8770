"""The frequencies of RoPE, for each way that a config may stretch them."""

import dataclasses
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jax_ops.checkpoint.options import Options

_Floats = npt.NDArray[np.floating]
_FIXED = {"partial_rotary_factor": 1, "rope_interleaved": False}


@dataclasses.dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...] = dataclasses.field(repr=False)  # radians a position, for each pair in a head
    gain: float = 1.0  # of both queries and keys

    def rotation(self, positions: jax.Array) -> jax.Array:
        """The cosines and sines, `[T, 2, D / 2]`."""
        angles = positions[:, None].astype(jnp.float32) * jnp.array(self.frequencies, jnp.float32)
        return self.gain * jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)


def read_rope(options: Options, head_size: int) -> Rope:
    """For a family with one RoPE. Up to transformers 4 it is `rope_theta` and `rope_scaling`."""
    parameters = options.section("rope_scaling") or options.section("rope_parameters")
    return _rope(options, parameters, options.positive("rope_theta", 10000), head_size)


def read_layer_rope(options: Options, head_size: int, layer_type: str, theta_key: str, *, scaled: bool) -> Rope:
    """For a family with a RoPE for each type of layer.

    Args:
        theta_key: The option that holds this one's base up to transformers 4.
        scaled: Whether `rope_scaling`, from the same versions, applies to this one.
    """
    by_type = options.section("rope_parameters")
    if by_type and not any(isinstance(parameters, Mapping) for parameters in by_type.values()):
        raise ValueError(f"the option rope_parameters must hold an object for each type of layer, got {by_type!r}")
    parameters = {**Options(by_type).section(layer_type), **(options.section("rope_scaling") if scaled else {})}
    return _rope(options, parameters, options.positive(theta_key), head_size)


def _rope(options: Options, parameters: Mapping[str, object], theta: float, head_size: int) -> Rope:
    if head_size % 2:
        raise ValueError(f"RoPE needs an even head size, got {head_size}")
    limit = options.size("max_position_embeddings")
    defaults = {"rope_theta": theta, "max_position_embeddings": limit, "original_max_position_embeddings": limit}
    rope = Options(parameters, defaults | {"rope_type": parameters.get("type") or "default"})
    options.require(_FIXED)
    rope.require(_FIXED)
    periods = (rope.positive("rope_theta") ** (np.arange(0, head_size, 2) / head_size)).astype(np.float32)
    frequencies, gain = rope.choice("rope_type", _STRETCHES)(rope, 1 / periods)
    return Rope(tuple(frequencies.tolist()), gain)


def _llama3(rope: Options, frequencies: _Floats) -> tuple[_Floats, float]:
    """Slows the pairs that turn seldom within the first context length, and blends between."""
    turns = frequencies * rope.positive("original_max_position_embeddings") / (2 * math.pi)
    bounds = [rope.positive("low_freq_factor"), rope.positive("high_freq_factor")]
    return frequencies * np.interp(turns, bounds, [1 / rope.positive("factor"), 1]), 1.0


def _yarn(rope: Options, frequencies: _Floats) -> tuple[_Floats, float]:
    """The same, but it blends by a pair's number, and sharpens the scores."""
    first_length, pairs = rope.positive("original_max_position_embeddings"), len(frequencies)
    factor = rope.positive("factor", rope.positive("max_position_embeddings") / first_length)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(first_length / (2 * math.pi * times)) / math.log(rope.positive("rope_theta"))

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns(rope.positive("beta_fast", 32)), pair_that_turns(rope.positive("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)

    gain = sharpening(1)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        gain = sharpening(rope.positive("mscale")) / sharpening(rope.positive("mscale_all_dim"))
    return frequencies * (1 - slowed + slowed / factor), rope.positive("attention_factor", gain)


_STRETCHES: dict[str, Callable[[Options, _Floats], tuple[_Floats, float]]] = {
    "default": lambda rope, frequencies: (frequencies, 1.0),
    "linear": lambda rope, frequencies: (frequencies / rope.positive("factor"), 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
}
