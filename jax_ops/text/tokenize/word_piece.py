"""A fast path for BERT's kind of tokenizer, with the same ids.

`tokenizers` tracks the offsets of every character even when none are wanted, and takes a microsecond or two for a
token: sixteen cores of that cannot feed one H100. Here it is only asked how it normalises and splits each character.
"""

import unicodedata

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from jax_ops import _extension


class WordPiece:
    @staticmethod
    def fits(tokenizer: Tokenizer) -> bool:
        return (
            isinstance(tokenizer.model, models.WordPiece)
            and isinstance(tokenizer.normalizer, normalizers.BertNormalizer)
            and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
            and tokenizer.model.token_to_id(tokenizer.model.unk_token) is not None
            and not any(token.normalized for token in tokenizer.get_added_tokens_decoder().values())
        )

    def __init__(self, tokenizer: Tokenizer) -> None:
        model, self._normalizer, self._splitter = tokenizer.model, tokenizer.normalizer, tokenizer.pre_tokenizer
        self._native = _extension.WordPiece(
            tokenizer.get_vocab(with_added_tokens=False),
            model.continuing_subword_prefix,
            model.token_to_id(model.unk_token),
            model.max_input_chars_per_word,
            [token.content for token in tokenizer.get_added_tokens_decoder().values()],
        )
        self._strips_accents = self._normalizer.normalize_str("é") == "e"
        self._tokenizer = tokenizer
        self._seen: set[str] = set()
        self._learn(set(map(chr, range(128))))

    def __reduce__(self) -> tuple[type, tuple[Tokenizer]]:
        return WordPiece, (self._tokenizer,)

    def encode(self, texts: list[str], limit: int) -> list[bytes | None]:
        """The first `limit` int32 ids of each text, or None for one that is left to the tokenizer.

        Those are the texts with an added token such as "[SEP]", or with a character that is seen for the first time.
        """
        encoded = self._native.encode([text.encode() for text in texts], limit)
        if None in encoded:
            left = (text for text, ids in zip(texts, encoded, strict=True) if ids is None)
            self._learn(set("".join(text[: 16 * limit] for text in left)))
        return encoded

    def _learn(self, characters: set[str]) -> None:
        spellings = {}
        for character in characters - self._seen:
            normalized = self._normalizer.normalize_str(f"a{character}a")  # the letters show where a word ends
            # The few marks that survive the stripping of accents are reordered by it, so they depend on their context.
            if not (self._strips_accents and any(map(_may_combine, normalized))):
                words = (word for word, _ in self._splitter.pre_tokenize_str(normalized))
                spellings[ord(character)] = " ".join(words)[1:-1]
        if spellings:
            self._native.learn(spellings)
        self._seen |= characters


def _may_combine(character: str) -> bool:
    return bool(unicodedata.combining(character)) or unicodedata.category(character) == "Cn"  # newer than Python
