"""Builds a checkpoint's tokenizer from whichever files it has."""

from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from jax_ops.models.checkpoint import Checkpoint
from jax_ops.models.hub import CheckpointError, first_line

_ROLES = ("cls_token", "sep_token", "unk_token", "pad_token", "mask_token")
_WORD_PIECE_TOKENS = dict(zip(_ROLES, ("[CLS]", "[SEP]", "[UNK]", "[PAD]", "[MASK]"), strict=True))
_ROBERTA_TOKENS = dict(zip(_ROLES, ("<s>", "</s>", "<unk>", "<pad>", "<mask>"), strict=True))
_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")


def read_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    """The tokenizer, with neither the padding nor the truncation that its file may ask for."""
    settings = checkpoint.json("special_tokens_map.json") | checkpoint.json("tokenizer_config.json")
    builders = {"tokenizer.json": _stored, "vocab.txt": _word_piece, "vocab.json": _byte_pairs}
    name = next(filter(checkpoint.file, builders), None)
    if name is None:
        raise checkpoint.error("has no tokenizer: neither tokenizer.json, vocab.txt nor vocab.json with merges.txt")
    try:
        tokenizer = builders[name](checkpoint, settings)
        _apply_settings(tokenizer, settings)
    except CheckpointError:
        raise
    except Exception as error:  # tokenizers raises nothing more specific
        raise checkpoint.error(f"cannot read {name}: {first_line(error)}") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _apply_settings(tokenizer: Tokenizer, settings: dict[str, Any]) -> None:
    """As in transformers, tokenizer_config.json overrules tokenizer.json."""
    if isinstance(tokenizer.normalizer, normalizers.BertNormalizer):
        names = {"do_lower_case": "lowercase", "tokenize_chinese_chars": "handle_chinese_chars"}
        for key, attribute in (names | {"strip_accents": "strip_accents"}).items():
            if settings.get(key) is not None:
                setattr(tokenizer.normalizer, attribute, settings[key])
    if isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel) and settings.get("add_prefix_space"):
        tokenizer.pre_tokenizer.add_prefix_space = True


def _stored(checkpoint: Checkpoint, settings: dict[str, Any]) -> Tokenizer:
    return Tokenizer.from_file(str(checkpoint.file("tokenizer.json")))


def _word_piece(checkpoint: Checkpoint, settings: dict[str, Any]) -> Tokenizer:
    kind = settings.get("tokenizer_class") or checkpoint.config.get("tokenizer_class") or "BertTokenizer"
    if kind.removesuffix("Fast") not in ("BertTokenizer", "DistilBertTokenizer"):
        raise checkpoint.error(f"the tokenizer {kind} is not supported without a tokenizer.json")
    special = _special_tokens(settings, _WORD_PIECE_TOKENS)
    vocabulary = str(checkpoint.file("vocab.txt"))
    tokenizer = Tokenizer(models.WordPiece.from_file(vocabulary, unk_token=special["unk_token"]))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    _add_tokens(tokenizer, checkpoint, settings, special)
    tokenizer.post_processor = processors.BertProcessing(*_separator_and_start(tokenizer, special))
    return tokenizer


def _byte_pairs(checkpoint: Checkpoint, settings: dict[str, Any]) -> Tokenizer:
    if (merges := checkpoint.file("merges.txt")) is None:
        raise checkpoint.error("has vocab.json but no merges.txt")
    is_roberta = checkpoint.model_type == "roberta"
    special = _special_tokens(settings, _ROBERTA_TOKENS if is_roberta else _GPT2_TOKENS)
    tokenizer = Tokenizer(models.BPE.from_file(str(checkpoint.file("vocab.json")), str(merges)))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    _add_tokens(tokenizer, checkpoint, settings, special)
    if is_roberta:
        separator, start = _separator_and_start(tokenizer, special)
        tokenizer.post_processor = processors.RobertaProcessing(separator, start, add_prefix_space=False)
    return tokenizer


def _special_tokens(settings: dict[str, Any], defaults: dict[str, str]) -> dict[str, str]:
    tokens = {role: settings.get(role) or default for role, default in defaults.items()}
    return {role: token["content"] if isinstance(token, dict) else token for role, token in tokens.items()}


def _add_tokens(
    tokenizer: Tokenizer, checkpoint: Checkpoint, settings: dict[str, Any], special: dict[str, str]
) -> None:
    tokenizer.add_special_tokens([token for token in special.values() if tokenizer.token_to_id(token) is not None])
    added = {number: {"content": content} for content, number in checkpoint.json("added_tokens.json").items()}
    added |= {int(number): token for number, token in settings.get("added_tokens_decoder", {}).items()}
    for number, token in sorted(added.items()):
        tokenizer.add_tokens([AddedToken(**token)])
        if tokenizer.token_to_id(token["content"]) != number:
            raise checkpoint.error(f"the added token {token['content']!r} cannot have the id {number}")


def _separator_and_start(tokenizer: Tokenizer, special: dict[str, str]) -> list[tuple[str, Any]]:
    for role in ("sep_token", "cls_token", "unk_token"):
        if tokenizer.token_to_id(special[role]) is None:
            raise ValueError(f"it lacks the token {special[role]}")
    return [(special[role], tokenizer.token_to_id(special[role])) for role in ("sep_token", "cls_token")]
