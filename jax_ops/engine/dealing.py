"""Packed batches for data parallelism: one buffer a device, balanced by tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_ops._core.arguments import as_index
from jax_ops.ops.ragged.batch import Ragged


def pack_for_devices(
    sequences: Sequence[Any],
    num_devices: int,
    *,
    capacity: int | None = None,
    max_sequences: int | None = None,
    max_len: int | None = None,
) -> tuple[Ragged, np.ndarray]:
    """Deals sequences of ids into `num_devices` packed buffers that hold nearly the same number of tokens.

    Returns a stack of `Ragged` on the host, with `values[num_devices, capacity]` and `offsets[num_devices,
    max_sequences + 1]`, to be mapped or sharded over its first axis; and `index[num_devices, max_sequences]`, which
    tells where in `sequences` each one came from, and is -1 for a slot that is left empty. The dealing depends on
    the lengths alone. The three sizes default to just enough: fix them, and every batch runs the same program.
    """
    if num_devices < 1:
        raise ValueError(f"pack_for_devices: num_devices must be at least 1, got {num_devices}")
    members = [np.asarray(sequence) for sequence in sequences]
    for i, member in enumerate(members):
        if member.ndim != 1 or (member.size and member.dtype.kind not in "iu"):
            raise ValueError(
                f"pack_for_devices: sequences[{i}] must be a list of ids, got {member.dtype}{member.shape}"
            )
    lengths = np.array([len(member) for member in members], int)
    slots = len(members) if max_sequences is None else max_sequences
    if len(members) > slots * num_devices:
        raise ValueError(f"pack_for_devices: {len(members)} sequences exceed {num_devices} x max_sequences = {slots}")

    hands: list[list[int]] = [[] for _ in range(num_devices)]
    loads = [0] * num_devices
    for i in np.argsort(-lengths, kind="stable").tolist():  # longest first, each to the emptiest buffer
        device = min((d for d in range(num_devices) if len(hands[d]) < slots), key=loads.__getitem__)
        hands[device].append(i)
        loads[device] += len(members[i])

    capacity, max_len = _size("capacity", capacity, max(loads)), _size("max_len", max_len, lengths.max(initial=0))
    index = np.full((num_devices, _size("max_sequences", max_sequences, max(map(len, hands)))), -1, np.int32)
    values, offsets = np.zeros((num_devices, capacity), np.int32), np.zeros((num_devices, index.shape[1] + 1), np.int32)
    for device, hand in enumerate(map(sorted, hands)):
        index[device, : len(hand)] = hand
        for slot, i in enumerate(hand):
            start = offsets[device, slot]
            values[device, start : start + lengths[i]] = as_index(members[i])
            offsets[device, slot + 1 :] = start + lengths[i]
    return Ragged.tree_unflatten(max_len, (values, offsets)), index


def _size(name: str, given: int | None, needed: Any) -> int:
    if given is not None and given < needed:
        raise ValueError(f"pack_for_devices: {name} is {given}, but these sequences need {needed}")
    return int(needed if given is None else given)
