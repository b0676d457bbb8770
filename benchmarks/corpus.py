"""Seeded texts in an invented language, with a WordPiece vocabulary that splits them much as BERT's splits English.

That is 30,522 entries, about 1.2 tokens a word and about 5 characters a token, with capitals and punctuation.
"""

import functools
import itertools
import string

import numpy as np
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

VOCAB_SIZE = 30522

_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_STEMS = 24_000


@functools.cache
def vocabulary() -> list[str]:
    rng = np.random.default_rng(0)
    syllables = ["".join(parts) for parts in itertools.product("bcdfghlmnprstvw", "aeiou", ["", "", "n", "r", "s"])]

    def words(count: int, most_syllables: int) -> list[str]:
        found: dict[str, None] = {}
        while len(found) < count:  # the first, which are the most frequent, are the shortest
            size = 1 + sum(len(found) > rank for rank in (100, 8000)[: most_syllables - 1])
            found["".join(syllables[i] for i in rng.integers(len(syllables), size=size))] = None
        return list(found)

    letters = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase), ".", ","]
    endings = words(VOCAB_SIZE - len(_SPECIAL) - _STEMS - len(letters), 2)
    return [*_SPECIAL, *words(_STEMS, 3), *letters, *(f"##{ending}" for ending in endings)]


def texts(lengths: list[int], count: int, seed: int = 0) -> list[str]:
    """`count` texts whose lengths in tokens, the two special ones included, are drawn from `lengths`."""
    rng, entries = np.random.default_rng(seed), vocabulary()
    stems, endings = entries[len(_SPECIAL) :][:_STEMS], [entry[2:] for entry in entries if entry.startswith("##")]
    zipf = 1 / np.arange(3, 3 + _STEMS)
    forms = [stems[i] for i in rng.choice(_STEMS, 200_000, p=zipf / zipf.sum())]
    for i, (ending, mark, capital) in enumerate(rng.random((len(forms), 3)).tolist()):
        forms[i] += endings[i % len(endings)] * (ending < 0.12) + ".,"[i % 2] * (mark < 0.1)
        forms[i] = forms[i].capitalize() if capital < 0.1 else forms[i]

    tokenizer = Tokenizer(models.WordPiece({entry: i for i, entry in enumerate(entries)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    sizes = np.array([len(encoding) for encoding in tokenizer.encode_batch_fast(forms)])

    ends = np.cumsum(rng.choice(lengths, count) - 2)
    drawn = rng.integers(len(forms), size=ends[-1])
    cuts = np.searchsorted(np.cumsum(sizes[drawn]), ends, side="right")
    words = np.array(forms, object)[drawn[: cuts[-1]]].tolist()
    return [" ".join(words[start:end]) for start, end in itertools.pairwise([0, *cuts.tolist()])]
