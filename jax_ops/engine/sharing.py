"""Lets concurrent callers share batches, without a thread of its own.

A caller joins the group that waits for the device, or else starts one and leads it: when the group before is done, the
leader runs everyone's rows as one batch. With no group before it, it starts at once.

Every wait is for a lock that a leader holds in a `with` block, so however the leader ends, nobody is left waiting.
"""

import os
import threading
import weakref
from collections.abc import Callable, Hashable

import numpy as np
from numpy.typing import NDArray

from jax_ops.engine.packing import Row, Shape

Results = NDArray[np.float32] | list[NDArray[np.float32]]  # one for each row


class _Group:
    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.tokens = 0
        self.is_open = True
        self.results: Results | None = None
        # Two locks, so that the next leader need not wait until each member has woken.
        self.unanswered, self.needs_device = threading.Lock(), threading.Lock()

    def admits(self, rows: list[Row], tokens: int, room: Shape) -> bool:
        return self.is_open and self.tokens + tokens <= room.tokens and len(self.rows) + len(rows) <= room.sequences

    def add(self, rows: list[Row], tokens: int) -> slice:
        """Where their results will be."""
        self.tokens += tokens
        self.rows += rows
        return slice(len(self.rows) - len(rows), len(self.rows))


class SharedQueue:
    """Groups of one kind run in the order of their arrival. Each holds at most a batch, and its members block.

    Attributes:
        calls: How many have come so far.
    """

    def __init__(self) -> None:
        self.calls = 0
        self._reset()
        _QUEUES.add(self)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._latest: dict[Hashable, _Group] = {}

    def share(
        self, kind: Hashable, rows: list[Row], tokens: int, room: Shape, run: Callable[[list[Row]], Results]
    ) -> Results | None:
        """The results of `rows`, or None if they were in the group of another caller, who failed.

        Args:
            kind: Callers share only if it is equal. Then their `room` and `run` must be alike too.
            tokens: Of all `rows`.
            room: Limits the tokens and sequences of a group.
            run: Is called if this caller leads. No other caller sees what it raises.
        """
        own = _Group()
        try:
            with own.unanswered, own.needs_device:
                with self._lock:
                    self.calls += 1
                    latest = self._latest.get(kind)
                    group = latest if latest and latest.admits(rows, tokens, room) else own
                    place = group.add(rows, tokens)
                    self._latest[kind] = group
                if group is own:
                    if latest:
                        _wait_for(latest.needs_device)
                    with self._lock:
                        own.is_open = False
                    own.results = run(own.rows)
        finally:
            with self._lock:
                if self._latest.get(kind) is own:
                    del self._latest[kind]
        _wait_for(group.unanswered)
        return None if group.results is None else group.results[place].copy()


def _wait_for(lock: threading.Lock) -> None:
    with lock:
        pass


def _forget_other_threads() -> None:
    """They do not exist in the child of a fork, so their locks would never be released."""
    for queue in _QUEUES:
        queue._reset()


_QUEUES: weakref.WeakSet[SharedQueue] = weakref.WeakSet()
os.register_at_fork(after_in_child=_forget_other_threads)
