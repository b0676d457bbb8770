"""What a checkpoint's files say about its tokenizer, and which file wins where they disagree, as in transformers."""

import warnings
from collections.abc import Mapping

from tokenizers import AddedToken

from jax_ops.checkpoint.reading import Checkpoint
from jax_ops.text.tokenize.classes import CLASSES, MISNAMED_ON_THE_HUB, UNKNOWN, Json, TokenizerClass

# In the order in which those that the vocabulary lacks get their ids.
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_MODULE_CONFIGS = [
    f"sentence_{word}_config.json"
    for word in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]


def read_module_config(checkpoint: Checkpoint) -> tuple[str, Json]:
    """The name and content of sentence_bert_config.json. It may have one of its earlier names."""
    name = next(filter(checkpoint.json, _MODULE_CONFIGS), _MODULE_CONFIGS[0])
    return name, checkpoint.json(name)


class TokenizerSettings:
    """A tokenizer's class, settings and special tokens.

    Args:
        checkpoint: Whose files to read.
        usual_class: The name of the class of transformers that the model's family has, if the files name none.
        overrules: Whether it also counts where they name another, as transformers has it for some families.

    Attributes:
        stored: The content of tokenizer.json, which is empty where there is none.
        overrides: The settings that sentence-transformers passes to the tokenizer.
        values: Those of tokenizer_config.json, with the overrides.
        named_tokens: The special tokens that have a role, such as "eos_token".
        extra_tokens: Those that have none.
        added_tokens: By the ids that the files give them.
    """

    def __init__(self, checkpoint: Checkpoint, usual_class: str, *, overrules: bool = False) -> None:
        self._checkpoint = checkpoint
        self.stored: Json = checkpoint.json("tokenizer.json")
        self.overrides = _read_overrides(checkpoint)
        self.values: Json = checkpoint.json("tokenizer_config.json") | self.overrides
        self.class_name = self._choose_class_name(usual_class, overrules)
        self.tokenizer_class = self._look_up_class()

        # A config that lists the added tokens stands in for the files that did so before.
        is_complete = "added_tokens_decoder" in self.values
        token_map = {} if is_complete else checkpoint.json("special_tokens_map.json")
        token_map = {key: value for key, value in token_map.items() if not self.overrides.get(key)}
        self.named_tokens = self._read_named_tokens(token_map)
        self.extra_tokens = self._read_extra_tokens(token_map)
        self.added_tokens = self._read_listed_tokens() if is_complete else self._read_older_tokens(token_map)

    def flag(self, name: str, default: bool | None = False) -> bool | None:
        value = self.values.get(name, default)
        if value is not None and not isinstance(value, bool):
            raise self._checkpoint.error(f"the tokenizer's {name} must be true, false or null, got {value!r:.60}")
        return value

    @property
    def gives_token_types(self) -> bool:
        if (names := self.values.get("model_input_names")) is None:
            return self.tokenizer_class.token_types
        if not isinstance(names, list):
            raise self._checkpoint.error(f"the tokenizer's model_input_names must be a list, got {names!r:.60}")
        return "token_type_ids" in names

    @property
    def truncates_left(self) -> bool:
        stored = self._part(self.stored, "truncation").get("direction")
        return str(self.values.get("truncation_side", stored)).lower() == "left"

    def _warn(self, departure: str) -> None:
        warnings.warn(f"{self._checkpoint.name}: {departure}, so transformers may give other ids", stacklevel=2)

    def _choose_class_name(self, usual: str, overrules: bool) -> str:
        checkpoint = self._checkpoint
        if checkpoint.name.lower().startswith(MISNAMED_ON_THE_HUB):
            return "TokenizersBackend"
        named = self.values.get("tokenizer_class") or checkpoint.config.get("tokenizer_class")
        name = usual if overrules or not named else str(named).removesuffix("Fast")
        has_only_byte_pairs = checkpoint.file("vocab.json") and not (self.stored or checkpoint.file("vocab.txt"))
        if has_only_byte_pairs and not _reads_bare_byte_pairs(name):
            substitute = usual if _reads_bare_byte_pairs(usual) else "GPT2Tokenizer"
            self._warn(f"vocab.json is read as a {substitute}, not a {name}")
            return substitute
        return name

    def _look_up_class(self) -> TokenizerClass:
        found = CLASSES.get(self.class_name)
        if found and found.fits(self.stored):
            return found
        if self.stored:
            reason = "is for another kind of vocabulary" if found else "is not known"
            self._warn(f"the tokenizer class {self.class_name} {reason}, and tokenizer.json is taken as it is")
        return UNKNOWN

    def _read_named_tokens(self, token_map: Json) -> dict[str, AddedToken]:
        padding = self._part(self.stored, "padding").get("pad_token")
        found: Json = dict.fromkeys(_ROLES) | {"pad_token": padding} | dict(self.tokenizer_class.tokens)
        for source in self.values, token_map:
            found |= {key: value for key, value in source.items() if key in _ROLES or _names_token(key, value)}
        # For a role of the model's own, such as "image_token", plain text in the config beats the map.
        own_roles = [key for key in found if key not in _ROLES]
        found |= {role: self.values[role] for role in own_roles if isinstance(self.values.get(role), str)}
        for extra in _extra_entry(self.values), token_map.get("extra_special_tokens"):
            if isinstance(extra, dict):
                found |= extra
        return {role: self._token(role, entry, special=True) for role, entry in found.items() if entry is not None}

    def _read_extra_tokens(self, token_map: Json) -> list[AddedToken]:
        sources = (_extra_entry(self.values), token_map.get("extra_special_tokens"))
        lists = [source for source in sources if isinstance(source, list)]
        if not lists and isinstance(older := token_map.get("additional_special_tokens"), list):
            lists = [older]
        lists = lists or [list(self.tokenizer_class.extra_tokens)]
        return [self._token("extra_special_tokens", entry, special=True) for entries in lists for entry in entries]

    def _read_listed_tokens(self) -> dict[int, AddedToken]:
        where = "added_tokens_decoder"
        listed = self._part(self.values, where)
        return {self._id(where, number): self._token(where, entry) for number, entry in listed.items()}

    def _read_older_tokens(self, token_map: Json) -> dict[int, AddedToken]:
        # added_tokens.json does not say which are special: those are, that a file names as such.
        named = self.values | token_map
        special = {token.content for role, token in self.named_tokens.items() if role in _ROLES and role in named}
        if isinstance(_extra_entry(self.values), list) or "extra_special_tokens" in token_map:
            special |= {token.content for token in self.extra_tokens}
        added = {
            self._id("added_tokens.json", number): AddedToken(content, special=content in special)
            for content, number in self._checkpoint.json("added_tokens.json").items()
        }
        entries = self.stored.get("added_tokens") or []
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise self._checkpoint.error("cannot read tokenizer.json: added_tokens must be a list of objects")
        for entry in entries:
            added[self._id("tokenizer.json", entry.get("id"))] = self._token("tokenizer.json", entry)
        return added

    def _token(self, where: str, entry: object, **forced: bool) -> AddedToken:
        fields: Json = entry if isinstance(entry, dict) else {"content": entry}
        options = {name: fields[name] for name in _TOKEN_OPTIONS if fields.get(name) is not None}
        if not isinstance(fields.get("content"), str) or not all(isinstance(on, bool) for on in options.values()):
            raise self._checkpoint.error(f"the tokenizer's {where} holds {entry!r:.60}, which is not a token")
        return AddedToken(fields["content"], **options | forced)

    def _id(self, where: str, number: object) -> int:
        if not str(number).isdecimal():
            raise self._checkpoint.error(f"the tokenizer's {where} holds {number!r:.60}, which is not an id")
        return int(str(number))

    def _part(self, parent: Json, key: str) -> Json:
        if not isinstance(part := parent.get(key) or {}, dict):
            raise self._checkpoint.error(f"the tokenizer's {key} must be a JSON object, got {part!r:.60}")
        return part


def _reads_bare_byte_pairs(class_name: str) -> bool:
    return CLASSES.get(class_name, UNKNOWN).bare_vocabulary == "vocab.json"


def _read_overrides(checkpoint: Checkpoint) -> Json:
    name, module = read_module_config(checkpoint)
    key = "tokenizer_args" if "tokenizer_args" in module else "processor_kwargs"
    if not isinstance(overrides := module.get(key) or {}, dict):
        raise checkpoint.error(f"{name}: {key} must be a JSON object, got {overrides!r:.60}")
    return overrides


def _extra_entry(values: Mapping[str, object]) -> object:
    """A list of tokens, or a dict of them by role. The newer name wins unless it is empty."""
    newer = values.get("extra_special_tokens")
    return newer or values.get("additional_special_tokens", newer)


def _names_token(key: str, value: object) -> bool:
    """Not so `add_bos_token`, which is a flag."""
    return key.endswith("_token") and (isinstance(value, str) or (isinstance(value, dict) and "content" in value))
