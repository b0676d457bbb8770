"""All that is particular to one `model_type`."""

import dataclasses
import json
from collections.abc import Callable, Collection, Mapping

from jax_ops.checkpoint.files import CONFIG, GENERATION_CONFIG
from jax_ops.checkpoint.layout import Layout
from jax_ops.checkpoint.options import Options
from jax_ops.checkpoint.reading import Checkpoint
from jax_ops.models.spec import Config

Json = Mapping[str, object]

# Options of transformers that change the computation of any family, each with the one value that is implemented.
_FIXED = {"add_cross_attention": False, "pruned_heads": {}}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """docs/adding-a-model.md walks through one.

    Attributes:
        former_model_type: Another name, which older files have.
        architecture: How transformers' class names begin, as in "BertModel".
        language_model: The whole name of its class for masked or next tokens.
        tokenizer: The class of a checkpoint that names none. With `overrules_tokenizer`, of any.
        defaults: As in `Options`, and `spellings` too.
        modernize: Respells an older config as transformers' own class reads it. That is also what is saved.
        read: Makes the config from the options.
        layouts: The ways to name the weights. The first is written, and the last has the names of transformers'
            modules, which adapters go by.
    """

    model_type: str
    former_model_type: str | None = None
    architecture: str
    language_model: str
    tokenizer: str
    overrules_tokenizer: bool = False
    defaults: Json
    spellings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    modernize: Callable[[Json], Json] = dict
    read: Callable[[Options], Config]
    layouts: tuple[Layout, ...]

    def options(self, config: Json) -> Options:
        return Options(config, self.defaults, self.spellings)

    def parse(self, config: Json) -> Config:
        options = self.options({**self.modernize(config), "model_type": self.model_type})
        options.require(_FIXED)
        parsed = dataclasses.replace(
            self.read(options),
            model_type=self.model_type,
            tied=options.flag("tie_word_embeddings", True),
            initializer_range=options.fraction("initializer_range", 0.02),
            original=json.dumps(options.values, sort_keys=True),
        )
        return _with_end_tokens(parsed, options) if parsed.block.causal else parsed

    def parse_checkpoint(self, checkpoint: Checkpoint, without: Collection[str] = ()) -> Config:
        """Its config.json `without` those options. Of generation_config.json, only the start and end tokens count."""
        stored = {key: value for key, value in checkpoint.config.items() if key not in without}
        try:
            config = self.parse(stored)
        except ValueError as error:
            raise checkpoint.error(f"{CONFIG}: {error}") from None
        if not config.block.causal:
            return config
        preferred = Options(checkpoint.json(GENERATION_CONFIG))
        try:
            return _with_end_tokens(config, preferred, Options(stored))
        except ValueError as error:
            raise checkpoint.error(f"{GENERATION_CONFIG}: {error}") from None


def _with_end_tokens(config: Config, *sources: Options) -> Config:
    """From the first source that names each."""

    def ids(key: str) -> tuple[int, ...]:
        return next(filter(None, (options.ids(key) for options in sources)), ())

    eos_ids = ids("eos_token_id")
    return dataclasses.replace(config, eos_ids=eos_ids, start_ids=(ids("bos_token_id") or eos_ids)[:1])
