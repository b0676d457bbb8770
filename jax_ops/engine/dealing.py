"""Packed batches for data parallelism: one buffer a device, balanced by tokens."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jax_ops._core.arguments import as_index
from jax_ops.engine.packing import fill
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
