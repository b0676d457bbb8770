"""Builds a checkpoint's tokenizer as transformers does: from its class, its settings and its vocabulary."""

import json
import warnings

from tokenizers import AddedToken, Tokenizer, decoders, models, processors

from jax_ops.checkpoint.hub import CheckpointError, first_line
from jax_ops.checkpoint.reading import Checkpoint
from jax_ops.text.tokenize.classes import Json, SpecialToken
from jax_ops.text.tokenize.settings import TokenizerSettings

_SOURCES = ("tokenizer.json", "vocab.txt", "vocab.json")
# What `clean_up_tokenization_spaces` takes the spaces from, in this order.
_CLOSED_UP = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


def read_tokenizer(checkpoint: Checkpoint, settings: TokenizerSettings) -> Tokenizer:
    """The tokenizer, with neither the padding nor the truncation that its file may ask for.

    A pickle or copy of it loses `encode_special_tokens`, which `tokenizers` does not serialise.
    """
    source = _choose_source(checkpoint, settings)
    try:
        document = settings.stored if source == "tokenizer.json" else _read_bare_vocabulary(checkpoint, source)
        tokenizer = _build(checkpoint, settings, document)
    except CheckpointError:
        raise
    except Exception as error:  # tokenizers raises nothing more specific
        raise checkpoint.error(f"cannot read {source}: {first_line(error)}") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _choose_source(checkpoint: Checkpoint, settings: TokenizerSettings) -> str:
    present = list(filter(checkpoint.file, _SOURCES))
    if not present:
        raise checkpoint.error("has no tokenizer: neither tokenizer.json, vocab.txt nor vocab.json with merges.txt")
    for name in present:
        if name in ("tokenizer.json", settings.tokenizer_class.bare_vocabulary):
            return name
    raise checkpoint.error(f"the tokenizer {settings.class_name} is not supported without a tokenizer.json")


def _read_bare_vocabulary(checkpoint: Checkpoint, name: str) -> Json:
    """In the form of a tokenizer.json."""
    path = str(checkpoint.file(name))
    if name == "vocab.txt":
        return {"model": {"vocab": models.WordPiece.read_file(path)}}
    if (merges_path := checkpoint.file("merges.txt")) is None:
        raise checkpoint.error("has vocab.json but no merges.txt")
    vocabulary, merges = models.BPE.read_file(path, str(merges_path))
    return {"model": {"vocab": vocabulary, "merges": merges}}


def _build(checkpoint: Checkpoint, settings: TokenizerSettings, document: Json) -> Tokenizer:
    if not isinstance(document.get("model"), dict):
        raise ValueError('it has no "model"')
    kind = settings.tokenizer_class
    flags = {name: settings.flag(name, default) for name, default in kind.flags.items()}
    if kind.model is None:
        tokenizer = Tokenizer.from_file(str(checkpoint.file("tokenizer.json")))
    else:
        model = {key: document["model"][key] for key in ("vocab", "merges") if key in document["model"]}
        if kind.has_unknown:
            model |= _unknown_entry(kind.model["type"], model["vocab"], _named(settings, "unk_token"))
        tokenizer = Tokenizer.from_str(json.dumps(document | {"model": {**model, **kind.model}, "added_tokens": []}))
    if kind.set_steps:
        kind.set_steps(tokenizer, flags)
    _add_tokens(checkpoint, settings, tokenizer)

    def special(role: str) -> tuple[str, int]:
        content = _named(settings, role)
        if (number := tokenizer.token_to_id(content)) is None:
            raise ValueError(f"it lacks the token {content!r}")
        return content, number

    if kind.post_processor:
        tokenizer.post_processor = kind.post_processor(special, flags)
    elif tokenizer.post_processor is None:
        tokenizer.post_processor = _plain_frame(settings, special)
    tokenizer.encode_special_tokens = bool(settings.flag("split_special_tokens"))
    _clean_up_spaces(settings, tokenizer)
    return tokenizer


def _named(settings: TokenizerSettings, role: str) -> str:
    if role not in settings.named_tokens:
        raise ValueError(f"{settings.class_name} needs a {role}")
    return settings.named_tokens[role].content


def _unknown_entry(algorithm: object, vocabulary: dict[str, int] | list[tuple[str, float]], token: str) -> Json:
    """How the "model" of tokenizer.json names the token for what it cannot spell."""
    if isinstance(vocabulary, list):
        return {"unk_id": next((number for number, (piece, _) in enumerate(vocabulary) if piece == token), 0)}
    if algorithm == "WordPiece" and token not in vocabulary:
        raise ValueError(f"it lacks the token {token}")
    return {"unk_token": token}


def _add_tokens(checkpoint: Checkpoint, settings: TokenizerSettings, tokenizer: Tokenizer) -> None:
    """Each that the vocabulary lacks gets the next free id."""
    present = tokenizer.get_added_tokens_decoder()
    listed = [token for number, token in sorted(settings.added_tokens.items()) if present.get(number) != token]
    named = {token.content for token in settings.named_tokens.values()}
    for token in listed:
        token.special = token.special or token.content in named
    known = {token.content for token in (*present.values(), *listed)}
    special = (*settings.named_tokens.values(), *settings.extra_tokens)
    tokenizer.add_tokens([*listed, *(token for token in special if token.content not in known)])
    if settings.tokenizer_class.resets_special_tokens:
        tokenizer.add_tokens([AddedToken(token.content, special=True) for token in special])
    for number, token in sorted(settings.added_tokens.items()):
        if token.content and (given := tokenizer.token_to_id(token.content)) != number:
            message = f"the added token {token.content!r} cannot have the id {number}"
            if not settings.stored:
                raise checkpoint.error(message)
            warnings.warn(f"{checkpoint.name}: {message}, and gets {given} as in transformers", stacklevel=1)
            break


def _plain_frame(settings: TokenizerSettings, special: SpecialToken) -> processors.PostProcessor:
    """`add_bos_token` and `add_eos_token` count only where there is no tokenizer.json."""

    def wanted(role: str) -> list[str]:
        return [role] if not settings.stored and settings.flag(f"add_{role}") and role in settings.named_tokens else []

    before, after = wanted("bos_token"), wanted("eos_token")
    first, second = [*before, "$A", *after], [f"{piece}:1" for piece in (*before, "$B", *after)]
    ids = [(role, special(role)[1]) for role in before + after]
    return processors.TemplateProcessing(single=first, pair=first + second, special_tokens=ids)


def _clean_up_spaces(settings: TokenizerSettings, tokenizer: Tokenizer) -> None:
    """Not for byte pairs, whose spaces are the text's own."""
    is_wanted = settings.flag("clean_up_tokenization_spaces") and not isinstance(tokenizer.model, models.BPE)
    if is_wanted and tokenizer.decoder is not None:
        replacements = [decoders.Replace(spaced, spaced.strip()) for spaced in _CLOSED_UP]
        tokenizer.decoder = decoders.Sequence([tokenizer.decoder, decoders.Fuse(), *replacements])
