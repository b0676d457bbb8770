"""The tokenizer classes of transformers.

Most of them take only the vocabulary from tokenizer.json. The rest of the pipeline follows from the class and its
settings, whatever the file says. To support another class, add it to `CLASSES`, and a case to make_tokenizers.py.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors

Json = dict[str, Any]
Flags = Mapping[str, bool | None]
SpecialToken = Callable[[str], tuple[str, int]]  # from a role, such as "cls_token", to its text and id

_QWEN2_WORD = "|".join(
    [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        r"[^\r\n\p{L}\p{N}]?\p{L}+",  # letters, with the space or sign before them
        r"\p{N}",  # each digit by itself
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


@dataclasses.dataclass(frozen=True)
class TokenizerClass:
    """The defaults describe a class that takes tokenizer.json as it is."""

    model: Mapping[str, object] | None = None  # the "model" of tokenizer.json, but for its vocabulary and merges
    set_steps: Callable[[Tokenizer, Flags], None] | None = None  # the normaliser, pre-tokenizer and decoder
    post_processor: Callable[[SpecialToken, Flags], processors.PostProcessor] | None = None
    flags: Flags = dataclasses.field(default_factory=dict)  # the settings that it reads, with their defaults
    tokens: Mapping[str, str | None] = dataclasses.field(default_factory=dict)  # by role, where the files name none
    extra_tokens: tuple[str, ...] = ()  # special ones without a role, where the files list none
    resets_special_tokens: bool = False  # whether they lose the options that the files give them, such as lstrip
    has_unknown: bool = False  # whether the model is told which token is the "unk_token"
    bare_vocabulary: str | None = None  # the file that will do without a tokenizer.json
    byte_level: bool = False
    token_types: bool = False  # whether the model is told which text of a pair a token is from

    def fits(self, stored: Json) -> bool:
        """Whether the vocabulary of this tokenizer.json makes sense to the class."""
        if self.model is None or not isinstance(stored.get("model"), dict):
            return True
        is_byte_level = _has_byte_level(stored.get("pre_tokenizer"))
        return _algorithm(stored["model"]) == self.model["type"] and is_byte_level == self.byte_level


def _has_byte_level(step: object) -> bool:
    if not isinstance(step, dict):
        return False
    return step.get("type") == "ByteLevel" or any(map(_has_byte_level, step.get("pretokenizers") or []))


def _algorithm(model: Json) -> str:
    if "type" in model:
        return str(model["type"])
    if "merges" in model:  # early files do not say
        return "BPE"
    return "Unigram" if isinstance(model.get("vocab"), list) else "WordPiece"


def _bert_steps(tokenizer: Tokenizer, flags: Flags) -> None:
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=flags["tokenize_chinese_chars"] is not False,
        strip_accents=flags["strip_accents"],
        lowercase=flags["do_lower_case"] is not False,
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()


def _byte_level_steps(tokenizer: Tokenizer, flags: Flags) -> None:
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(flags["add_prefix_space"]))
    tokenizer.decoder = decoders.ByteLevel()


def _qwen2_steps(tokenizer: Tokenizer, flags: Flags) -> None:
    words = pre_tokenizers.Split(Regex(_QWEN2_WORD), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(flags["add_prefix_space"]), use_regex=False)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()


def _unigram_steps(tokenizer: Tokenizer, flags: Flags) -> None:
    # Of the stored normalisers, only SentencePiece's table of characters stays.
    stored = tokenizer.normalizer
    steps = list(stored) if isinstance(stored, normalizers.Sequence) else [stored]  # type: ignore[call-overload]
    tokenizer.normalizer = next((step for step in steps if isinstance(step, normalizers.Precompiled)), None)
    scheme = "always" if flags["add_prefix_space"] else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)


def _llama_steps(tokenizer: Tokenizer, flags: Flags) -> None:
    decoding = _byte_fallback_decoding()
    if flags["add_prefix_space"] is False:
        scheme = "never"
    else:
        scheme = "always" if flags["legacy"] else "first"  # "always" puts a space after each special token too
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.decoder = decoders.Sequence(decoding)


def _gemma_steps(tokenizer: Tokenizer, flags: Flags) -> None:
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = None
    tokenizer.decoder = decoders.Sequence(_byte_fallback_decoding())


def _byte_fallback_decoding() -> list[decoders.Decoder]:
    return [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]


def _bert_frame(special: SpecialToken, flags: Flags) -> processors.PostProcessor:
    return processors.BertProcessing(special("sep_token"), special("cls_token"))


def _roberta_frame(special: SpecialToken, flags: Flags) -> processors.PostProcessor:
    trim_offsets, add_prefix_space = flags["trim_offsets"] is not False, bool(flags["add_prefix_space"])
    return processors.RobertaProcessing(special("sep_token"), special("cls_token"), trim_offsets, add_prefix_space)


def _mpnet_frame(special: SpecialToken, flags: Flags) -> processors.PostProcessor:
    return processors.RobertaProcessing(special("sep_token"), special("cls_token"), True, False)


def _unigram_frame(special: SpecialToken, flags: Flags) -> processors.PostProcessor:
    return processors.RobertaProcessing(special("eos_token"), special("bos_token"), False, False)


_SENTENCE_PIECE_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_ROBERTA_TOKENS = _SENTENCE_PIECE_TOKENS | {
    "sep_token": "</s>",
    "cls_token": "<s>",
    "pad_token": "<pad>",
    "mask_token": "<mask>",
}

AS_STORED = TokenizerClass()
UNKNOWN = TokenizerClass(token_types=True)  # all that tokenizer.json gives is used
_BERT = TokenizerClass(
    model={"type": "WordPiece", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
    set_steps=_bert_steps,
    post_processor=_bert_frame,
    flags={"do_lower_case": True, "strip_accents": None, "tokenize_chinese_chars": True},
    tokens={f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")},
    has_unknown=True,
    bare_vocabulary="vocab.txt",
    token_types=True,
)
_GPT2 = TokenizerClass(
    model={"type": "BPE"},
    set_steps=_byte_level_steps,
    flags={"add_prefix_space": False},
    tokens={**dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"), "pad_token": None},
    bare_vocabulary="vocab.json",
    byte_level=True,
)
_ROBERTA = dataclasses.replace(
    _GPT2,
    post_processor=_roberta_frame,
    flags={"add_prefix_space": False, "trim_offsets": True},
    tokens=_ROBERTA_TOKENS,
)

# By their names without "Fast", which makes no difference.
CLASSES = {
    "TokenizersBackend": AS_STORED,
    "PreTrainedTokenizer": AS_STORED,
    "BloomTokenizer": AS_STORED,
    "BertTokenizer": _BERT,
    "DistilBertTokenizer": dataclasses.replace(_BERT, token_types=False),
    "ElectraTokenizer": _BERT,
    "MPNetTokenizer": dataclasses.replace(
        _BERT, post_processor=_mpnet_frame, tokens=_ROBERTA_TOKENS | {"unk_token": "[UNK]"}, token_types=False
    ),
    "GPT2Tokenizer": _GPT2,
    "Qwen2Tokenizer": dataclasses.replace(
        _GPT2,
        set_steps=_qwen2_steps,
        tokens=dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
        resets_special_tokens=True,
    ),
    "RobertaTokenizer": _ROBERTA,
    "BartTokenizer": _ROBERTA,
    "XLMRobertaTokenizer": TokenizerClass(
        model={"type": "Unigram", "unk_id": 3},
        set_steps=_unigram_steps,
        post_processor=_unigram_frame,
        flags={"add_prefix_space": True},
        tokens=_ROBERTA_TOKENS,
    ),
    "CamembertTokenizer": TokenizerClass(
        model={"type": "Unigram"},
        set_steps=_unigram_steps,
        post_processor=_unigram_frame,
        flags={"add_prefix_space": True},
        tokens=_ROBERTA_TOKENS,
        extra_tokens=("<s>NOTUSED", "</s>NOTUSED", "<unk>NOTUSED"),
        has_unknown=True,
    ),
    "GemmaTokenizer": TokenizerClass(
        model={"type": "BPE", "byte_fallback": True, "fuse_unk": True},
        set_steps=_gemma_steps,
        tokens={f"{role}_token": f"<{role}>" for role in ("unk", "bos", "eos", "pad", "mask")},
        has_unknown=True,
    ),
    "LlamaTokenizer": TokenizerClass(
        model={"type": "BPE", "byte_fallback": True, "fuse_unk": True},
        set_steps=_llama_steps,
        flags={"add_prefix_space": True, "legacy": False},
        tokens=_SENTENCE_PIECE_TOKENS,
    ),
}

# These repositories name a class that does not fit their files, and transformers overrules it.
MISNAMED_ON_THE_HUB = ("deepseek-ai/deepseek-r1-distill-llama-", "deepseek-ai/deepseek-coder-")
