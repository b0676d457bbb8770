"""Where the special tokens go."""

from tokenizers import Tokenizer

from jax_ops.models.checkpoint import Checkpoint

_PROBE = 2**31 - 1  # an id that no special token has


class Template:
    """The special tokens around one text or a pair, learnt from what the tokenizer does to an example."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        probe = tokenizer.encode("a", add_special_tokens=False)
        probe.truncate(0)
        probe.pad(1, pad_id=_PROBE)
        single, pair = tokenizer.post_process(probe), tokenizer.post_process(probe, probe)
        (at,), (first, second) = ([i for i, id in enumerate(e.ids) if id == _PROBE] for e in (single, pair))
        self.before, self.after = single.ids[:at], single.ids[at + 1 :]
        self.pair_before, self.between = pair.ids[:first], pair.ids[first + 1 : second]
        self.pair_after = pair.ids[second + 1 :]
        self.size, self.pair_size = len(single) - 1, len(pair) - 2
        self.second_type = pair.type_ids[second]
        if any(single.type_ids) or pair.type_ids != [0] * second + [self.second_type] * (len(pair) - second):
            raise checkpoint.error(f"tokenizer.json: the token types {pair.type_ids} of a pair are not supported")

    def single(self, ids: list[int]) -> list[int]:
        ids[:0] = self.before
        ids += self.after
        return ids

    def pair(self, first: list[int], second: list[int]) -> tuple[list[int], int]:
        """The sequence, and where the second text starts in it."""
        head = self.pair_before + first + self.between
        return head + second + self.pair_after, len(head)
