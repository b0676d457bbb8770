"""Packed batches for data parallelism: one buffer a device, balanced by tokens."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jax_ops._core.arguments import as_index
from jax_ops.engine.packing import fill
from jax_ops.engine.requests import as_count
from jax_ops.ops.ragged.batch import Ragged


def pack_for_devices(
    sequences: Sequence[ArrayLike],
    num_devices: int,
    *,
    capacity: int | None = None,
    max_sequences: int | None = None,
    max_len: int | None = None,
) -> tuple[Ragged, NDArray[np.int32]]:
    """Deals sequences of ids into `num_devices` packed buffers that hold nearly the same number of tokens.

    The dealing depends on the lengths alone. The three sizes default to just enough: fix them, and every batch runs
    the same program.

    Args:
        sequences: The ids of each sequence.
        num_devices: How many buffers to fill.
        capacity: The tokens of each buffer.
        max_sequences: The slots of each buffer.
        max_len: No sequence may be longer.

    Returns:
        A stack of `Ragged` on the host, with `values[num_devices, capacity]` and `offsets[num_devices,
        max_sequences + 1]`, to be mapped or sharded over its first axis; and `index[num_devices, max_sequences]`,
        which tells where in `sequences` each one came from, and is -1 for a slot that is left empty.
    """
    if num_devices < 1:
        raise ValueError(f"pack_for_devices: num_devices must be at least 1, got {num_devices}")
    members = _checked("pack_for_devices", sequences)
    lengths = np.array([len(member) for member in members], int)
    slots = len(members) if max_sequences is None else max_sequences
    if len(members) > slots * num_devices:
        raise ValueError(f"pack_for_devices: {len(members)} sequences exceed {num_devices} x max_sequences = {slots}")

    shares = _deal(lengths, num_devices, slots)
    capacity = _size("capacity", capacity, max(lengths[share].sum() for share in shares))
    max_len = _size("max_len", max_len, lengths.max(initial=0))
    max_sequences = _size("max_sequences", max_sequences, max(map(len, shares)))
    values = np.zeros((num_devices, capacity), np.int32)
    offsets = np.zeros((num_devices, max_sequences + 1), np.int32)
    index = np.full((num_devices, max_sequences), -1, np.int32)
    for device, share in enumerate(shares):
        if share:
            ids = np.concatenate([as_index(members[i]) for i in share])
            fill(values[device], offsets[device], ids, lengths[share])
            index[device, : len(share)] = share
    return Ragged.tree_unflatten(max_len, (values, offsets)), index


class PackedBatches:
    """Shuffled batches for training, all of one shape, so that a step compiles once.

    It has a length, and iterating gives the `(ids, index)` of `pack_for_devices` for each batch. `index` counts through
    all the columns in turn: with `n` examples, `n + i` is the second sequence of example `i`.

    Args:
        *columns: The ids of a sequence for each example. An example's sequences, such as a query and its passage, stay
            in one batch, though not on one device.
        batch_tokens: The most in a batch, over all devices. It is raised to fit the longest example.
        num_devices: How many buffers a batch has.
        epochs: How often each example comes.
        seed: For their order.
    """

    def __init__(
        self, *columns: Sequence[ArrayLike], batch_tokens: int, num_devices: int = 1, epochs: int = 1, seed: int = 0
    ) -> None:
        counts = [len(column) for column in columns]
        if len(set(counts)) != 1 or not counts[0]:
            raise ValueError(f"PackedBatches: the columns must have one length, from 1 on, got {counts}")
        self._sequences = _checked("PackedBatches", [ids for column in columns for ids in column])
        self._num_devices = as_count("num_devices", num_devices)
        lengths = np.array([len(ids) for ids in self._sequences]).reshape(len(columns), -1)
        tokens, rng = lengths.sum(axis=0).tolist(), np.random.default_rng(seed)
        budget = max(as_count("batch_tokens", batch_tokens), *tokens)
        starts = counts[0] * np.arange(len(columns))[:, None]
        self._batches = [
            (starts + examples).ravel()
            for _ in range(as_count("epochs", epochs))
            for examples in _shuffled_epoch(tokens, budget, rng)
        ]
        longest = int(lengths.max())
        capacity = (budget - longest) // self._num_devices + longest  # a device gets at most a sequence past its share
        capacity += -capacity % 128  # or XLA copies the activations, to split the weights' gradients evenly
        self._sizes = {"capacity": capacity, "max_sequences": max(map(len, self._batches)), "max_len": longest}

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[tuple[Ragged, NDArray[np.int32]]]:
        for batch in self._batches:
            ids, index = pack_for_devices([self._sequences[i] for i in batch], self._num_devices, **self._sizes)
            yield ids, np.where(index >= 0, batch[index], -1).astype(np.int32)


def _shuffled_epoch(tokens: Sequence[int], budget: int, rng: np.random.Generator) -> Iterator[list[int]]:
    batch: list[int] = []
    total = 0
    for i in rng.permutation(len(tokens)).tolist():
        if total + tokens[i] > budget:
            yield batch
            batch, total = [], 0
        batch.append(i)
        total += tokens[i]
    yield batch


def _checked(caller: str, sequences: Sequence[ArrayLike]) -> list[np.ndarray]:
    members = [np.asarray(sequence) for sequence in sequences]
    for i, member in enumerate(members):
        if member.ndim != 1 or (member.size and member.dtype.kind not in "iu"):
            raise ValueError(f"{caller}: sequences[{i}] must be a list of ids, got {member.dtype}{member.shape}")
    return members


def _deal(lengths: NDArray[np.int64], num_devices: int, slots: int) -> list[list[int]]:
    """The sequences of each device, in their order. The longest is dealt first, each to the emptiest buffer."""
    shares: list[list[int]] = [[] for _ in range(num_devices)]
    loads = [0] * num_devices
    for i in np.argsort(-lengths, kind="stable").tolist():
        with_room = (device for device in range(num_devices) if len(shares[device]) < slots)
        emptiest = min(with_room, key=lambda device: loads[device])
        shares[emptiest].append(i)
        loads[emptiest] += lengths[i]
    return [sorted(share) for share in shares]


def _size(name: str, given: int | None, needed: int) -> int:
    if given is not None and given < needed:
        raise ValueError(f"pack_for_devices: {name} is {given}, but these sequences need {needed}")
    return int(needed if given is None else given)
