"""Where the special tokens go."""

from tokenizers import Encoding, Tokenizer

from jax_ops.checkpoint.reading import Checkpoint
from jax_ops.engine.packing import Ids, as_ids

_PROBE = 2**31 - 1  # an id that no special token has


class Template:
    """The special tokens around one text or a pair, learnt from what the tokenizer does to an example."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, token_types: bool = True) -> None:
        """Without `token_types`, both texts of a pair have type 0."""
        probe = tokenizer.encode("a", add_special_tokens=False)
        probe.truncate(0)
        probe.pad(1, pad_id=_PROBE)
        single, pair = tokenizer.post_process(probe), tokenizer.post_process(probe, probe)
        [at] = _probes(single)
        first, second = _probes(pair)
        self._before, self._after = as_ids(single.ids[:at]), as_ids(single.ids[at + 1 :])
        self._pair_before, self._between = as_ids(pair.ids[:first]), as_ids(pair.ids[first + 1 : second])
        self.pair_after = as_ids(pair.ids[second + 1 :])
        self.size, self.pair_size = len(single) - 1, len(pair) - 2
        self.opening_size = at  # of the special tokens before a single text
        self.second_type = pair.type_ids[second] if token_types else 0
        supported = [0] * second + [self.second_type] * (len(pair) - second)
        if token_types and (any(single.type_ids) or pair.type_ids != supported):
            raise checkpoint.error(f"tokenizer.json: the token types {pair.type_ids} of a pair are not supported")

    def single(self, ids: Ids) -> Ids:
        return self._before + ids + self._after

    def pair(self, first: Ids, second: Ids) -> tuple[Ids, int]:
        """The sequence, and where the second text starts in it."""
        head = self._pair_before + first + self._between
        return head + second + self.pair_after, len(head)


def _probes(encoding: Encoding) -> list[int]:
    return [place for place, token in enumerate(encoding.ids) if token == _PROBE]
