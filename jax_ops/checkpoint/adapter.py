"""LoRA adapters in the layout of PEFT: their options, and the base that they refer to."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence

from jax_ops.checkpoint import files
from jax_ops.checkpoint.files import ADAPTER_CONFIG
from jax_ops.checkpoint.folder import Folder
from jax_ops.checkpoint.hub import CheckpointError
from jax_ops.checkpoint.options import Options

PREFIX = "base_model.model."  # of every tensor
ALL_LINEAR = "all-linear"
LABELS = "jax_ops.labels"  # in the tensors' metadata, because PEFT's config has no place for them

_IMPLEMENTED = (
    *("peft_type", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "bias", "init_lora_weights"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora"),
    *("target_modules", "exclude_modules", "modules_to_save", "layers_to_transform"),
)
_WITHOUT_EFFECT = (
    *("peft_version", "inference_mode", "lora_dropout", "fan_in_fan_out", "layers_pattern"),
    *("eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
)
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")  # the others change the base's weights too


@dataclasses.dataclass(frozen=True)
class Selection:
    """Modules by their names in transformers: a regular expression for the whole name, or a list of its ends."""

    names: str | tuple[str, ...] = ()

    @classmethod
    def of(cls, what: str, names: object) -> "Selection":
        if isinstance(names, str):
            return cls(_checked_pattern(what, names))
        if not isinstance(names, list | tuple | set | frozenset) or not all(isinstance(name, str) for name in names):
            raise ValueError(f"{what} must be a list of names or a regular expression, got {names!r}")
        return cls(tuple(sorted(names)))

    def __contains__(self, name: str) -> bool:
        if isinstance(self.names, str):
            return re.fullmatch(self.names, name) is not None
        return any(f".{name}".endswith(f".{end}") for end in self.names)

    def has_linear(self, name: str) -> bool:
        return self.names == ALL_LINEAR or name in self

    def surrounds(self, name: str) -> bool:
        """Whether it has the module, or one that the module lies in."""
        steps = name.split(".")
        return any(".".join(steps[: i + 1]) in self for i in range(len(steps)))


class LoraOptions:
    """An adapter_config.json. Any option that is set and unknown is refused, since most change the computation."""

    def __init__(self, config: Mapping[str, object]) -> None:
        options = Options(config)
        options.require({"peft_type": "LORA", "bias": "none"})
        for key, value in config.items():
            changes_base = key == "init_lora_weights" and value not in _PLAIN_STARTS
            if changes_base or (value and key not in (*_IMPLEMENTED, *_WITHOUT_EFFECT)):
                raise ValueError(f"the option {key} = {value!r} is not supported")
        self.targets, self._excluded, self._whole = (
            Selection.of(f"the option {key}", config.get(key) or ())
            for key in ("target_modules", "exclude_modules", "modules_to_save")
        )
        layers = options.ids("layers_to_transform")
        self._layers = layers if not isinstance(self.targets.names, str) else ()
        self._is_stabilized = options.flag("use_rslora")
        ranks, alphas = Options(options.section("rank_pattern")), Options(options.section("alpha_pattern"))
        # The first pattern that fits counts, and the last fits any name.
        self._ranks = [(_checked_pattern("rank_pattern", key), ranks.size(key)) for key in ranks.values]
        self._ranks.append((".*", options.size("r", 8)))
        self._alphas = [(_checked_pattern("alpha_pattern", key), alphas.positive(key)) for key in alphas.values]
        self._alphas.append((".*", options.positive("lora_alpha", 8)))
        self.task = str(config.get("task_type") or options.section("auto_mapping").get("base_model_class"))

    def adapts(self, name: str, layer: int | None) -> bool:
        """Whether that linear module, in the block of that number, has an adapter."""
        if name in self._excluded or self._whole.surrounds(name):
            return False
        in_layers = not self._layers or layer in self._layers or name in self.targets.names
        return in_layers and self.targets.has_linear(name)

    def rank(self, name: str) -> int:
        return next(rank for pattern, rank in self._ranks if _ends_with(pattern, name))

    def alpha(self, name: str) -> float:
        """That which gives the adapter's scale when it is divided by the rank."""
        alpha = next(alpha for pattern, alpha in self._alphas if _ends_with(pattern, name))
        return alpha * math.sqrt(self.rank(name)) if self._is_stabilized else alpha


class StoredAdapter:
    def __init__(self, folder: Folder) -> None:
        self.folder, self._config = folder, folder.json(ADAPTER_CONFIG)
        try:
            self.options = LoraOptions(self._config)
        except ValueError as error:
            raise folder.error(f"{ADAPTER_CONFIG}: {error}") from None

    def open_base(self) -> Folder:
        address, revision = self._config.get("base_model_name_or_path"), self._config.get("revision")
        if not address or not isinstance(address, str):
            raise self.folder.error(f"{ADAPTER_CONFIG} has no base_model_name_or_path")
        try:
            base = Folder(address, str(revision) if revision else None)
        except CheckpointError as error:
            raise self.folder.error(f"cannot read its base_model_name_or_path: {error}") from error
        base.name = f"{self.folder.name}: its base {address}"
        return base

    def replaces(self, name: str) -> bool:
        """Whether a file of the base gives way. The files of two tokenizers are not mixed."""
        has_tokenizer = any(map(self.folder.has, (files.TOKENIZER, *files.VOCABULARIES)))
        return self.folder.has(name) or (has_tokenizer and name in files.TOKENIZER_SETTINGS)


def stored_prefix(tensors: Sequence[str], prefixes: Sequence[str]) -> str:
    """Which of a family's `prefixes` the model had that the adapter was made for."""
    names = [name.removeprefix(PREFIX) for name in tensors]
    return next((prefix for prefix in prefixes if any(name.startswith(prefix) for name in names)), "")


def _ends_with(pattern: str, name: str) -> bool:
    return re.fullmatch(rf"(.*\.)?({pattern})", name) is not None


def _checked_pattern(what: str, pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{what} has {pattern!r}, which is no regular expression: {error}") from None
    return pattern
