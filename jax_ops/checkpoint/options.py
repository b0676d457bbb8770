"""Reads the options of a config.json, with errors that name them."""

from collections.abc import Collection, Mapping
from typing import Any

ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "relu": "relu"}


def check_fixed(config: Mapping[str, Any], implemented: Mapping[str, Any]) -> None:
    """Refuses any value of these options but the one that is implemented."""
    for key, value in implemented.items():
        if config.get(key) not in (None, value):
            raise ValueError(f"the option {key} = {config[key]!r} is not supported, only {value!r}")


def read_option(config: Mapping[str, Any], key: str, default: Any) -> Any:
    """The option, which must be of the default's kind."""
    if (value := config.get(key)) is None:
        return default
    if isinstance(default, str):
        wanted, fits = "a name", isinstance(value, str)
    elif isinstance(default, bool):
        wanted, fits = "true or false", isinstance(value, bool)
    elif isinstance(default, int):
        wanted, fits = "a whole number", type(value) is int and value >= 0
    else:
        wanted, fits = "a number from 0 up to 1", type(value) in (int, float) and 0 <= value < 1
    if not fits:
        raise ValueError(f"the option {key} must be {wanted}, got {value!r}")
    return type(default)(value)


def read_choice(config: Mapping[str, Any], key: str, default: str, choices: Collection[str]) -> str:
    if (value := read_option(config, key, default)) not in choices:
        raise ValueError(f"the option {key} = {value!r} is not supported, only {', '.join(choices)}")
    return value
