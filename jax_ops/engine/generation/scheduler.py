"""Decides which prompts the device reads and which rows it decodes, a turn at a time. It touches no device.

A turn is planned before the tokens of the one before it are known. So a row may be decoded past its end, and its pages
may go to another while that is under way. That is safe because the device runs the turns in order.
"""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_ops.engine.generation.beams import Beams, Candidates
from jax_ops.engine.generation.pages import PAGE_SIZE, Pages, pages_for, prefix_keys
from jax_ops.engine.generation.request import Call, Ids, Request


class Piece(NamedTuple):
    """Tokens for the prefill, which follow `start` that are cached."""

    ids: Ids
    start: int
    table: list[int]

    @property
    def end(self) -> int:
        return self.start + len(self.ids)


class Row(NamedTuple):
    """A sequence to decode. It reads its latest token first, which follows `cached` others."""

    request: Request
    new_ids: list[int]  # as far as the host knows them
    source: int  # the row of the turn before that has the rest, or -1
    cached: int
    steps: int
    table: list[int]


class Choices(NamedTuple):
    """What the device chose for the rows of a turn."""

    ids: NDArray[np.int32]  # [B, steps]
    logprobs: NDArray[np.float32] | None
    candidates: Candidates | None


@dataclasses.dataclass(eq=False)
class _Entry:
    """A request's place in the cache, with all that is planned counted as done."""

    request: Request
    tables: list[list[int]] = dataclasses.field(default_factory=list)  # one for each beam
    beams: Beams | None = None
    cached: int = 0
    to_prefill: Ids = dataclasses.field(default_factory=lambda: np.zeros(0, np.int32))  # from the first token on
    keys: list[bytes] = dataclasses.field(default_factory=list)  # of its full pages
    unseen: int = 0  # tokens that the device has yet to tell
    row: int = -1  # its first in the latest turn that decodes it

    @property
    def headroom(self) -> int:
        """The pages to keep free for it. Beams get all they may need, as their search would have to start again."""
        request = self.request
        return 1 if request.width == 1 else request.width * (pages_for(request.allowed) + 1)


@dataclasses.dataclass
class Turn:
    """The device prefills the pieces, then copies pages, and then decodes the rows."""

    steps: int
    prefill_allowance: int
    pieces: list[Piece] = dataclasses.field(default_factory=list)
    copies: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # from, and to
    rows: list[Row] = dataclasses.field(default_factory=list)
    firsts: dict[_Entry, int] = dataclasses.field(default_factory=dict)  # the first row of each
    width: int = 0  # of all the entries that it serves, also those whose prefill goes on
    headroom: int = 0  # likewise


class Scheduler:
    """Calls take turns at free rows. When pages run out, the youngest request gives up its own, and is read again.

    Args:
        pages: Enough for any one request.
        rows: At least the beams of any one.
    """

    def __init__(self, pages: int, rows: int) -> None:
        self.pages, self._rows = Pages(pages), rows
        self._running: list[_Entry] = []  # the oldest first
        self._waiting: collections.OrderedDict[Call, collections.deque[_Entry]] = collections.OrderedDict()

    def add(self, request: Request) -> None:
        self._waiting.setdefault(request.call, collections.deque()).append(_Entry(request))

    def plan(self, steps: int, prefill_tokens: int) -> Turn:
        """All turns but the latest must be recorded. With beams `steps` is 1, and the latest must be recorded too."""
        self._drop_ended()
        turn, served = Turn(steps, prefill_tokens), 0
        while served < len(self._running) or self._admit(turn):
            entry = self._running[served]
            end = min(max(entry.cached, len(entry.to_prefill)) + steps, entry.request.most_cached)
            if self._lacking(entry, end) > self.pages.available:
                self._preempt(self._running.pop())
                continue
            self._grow(entry, end, turn)
            self._prefill(entry, turn)
            if entry.cached >= len(entry.to_prefill):
                self._decode(entry, end, turn)
            turn.width += entry.request.width
            turn.headroom += entry.headroom
            served += 1
        return turn

    def record(self, turn: Turn, choices: Choices) -> None:
        ids = choices.ids.tolist()
        for entry, first in turn.firsts.items():
            request, steps = entry.request, turn.rows[first].steps
            entry.unseen -= steps
            if request.is_over:
                continue
            if entry.beams is None:
                logprobs = [] if choices.logprobs is None else choices.logprobs[first, :steps].tolist()
                request.progress = request.extended(request.progress, ids[first][:steps], logprobs)
            else:
                assert choices.candidates is not None
                rows = slice(first, first + len(entry.tables))
                parents = entry.beams.extend(choices.candidates.of(rows))
                tables = [self.pages.share(entry.tables[parent]) for parent in parents]
                self._release(entry)
                entry.tables = tables

    def _drop_ended(self) -> None:
        for entry in self._running:
            if entry.request.is_over or entry.cached == entry.request.most_cached:
                self._release(entry)
        self._running = [entry for entry in self._running if entry.tables]
        for call, queue in list(self._waiting.items()):
            self._waiting[call] = collections.deque(entry for entry in queue if not entry.request.is_over)
            if not self._waiting[call]:
                del self._waiting[call]

    def _admit(self, turn: Turn) -> bool:
        """Starts the request that is next, if there is room. The turn has served all that are running."""
        if not (self._waiting and turn.prefill_allowance):
            return False
        call, queue = next(iter(self._waiting.items()))
        entry, request = queue[0], queue[0].request
        if entry.unseen or request.width + turn.width > self._rows:
            return False

        to_prefill = request.tokens(request.progress.ids)[:-1]  # the last token is read by a step
        keys = list(prefix_keys(to_prefill))
        table = self.pages.share_prefix(keys)
        needed = pages_for(min(len(to_prefill) + turn.steps, request.most_cached)) - len(table)
        if self._running and needed + turn.headroom + entry.headroom > self.pages.available:
            self.pages.release(table)
            return False

        entry.tables, entry.cached = [table], len(table) * PAGE_SIZE
        entry.to_prefill, entry.keys = to_prefill, keys
        entry.beams = Beams(request) if request.width > 1 else None
        self._running.append(queue.popleft())
        self._waiting.move_to_end(call)
        if not queue:
            del self._waiting[call]
        return True

    def _preempt(self, entry: _Entry) -> None:
        self._release(entry)
        call = entry.request.call
        self._waiting.setdefault(call, collections.deque()).appendleft(entry)
        self._waiting.move_to_end(call, last=False)

    def _release(self, entry: _Entry) -> None:
        for table in entry.tables:
            self.pages.release(table)
        entry.tables = []

    def _lacking(self, entry: _Entry, end: int) -> int:
        """The pages that `_grow` takes."""
        if len(entry.tables) > 1 and entry.cached % PAGE_SIZE:
            return len(entry.tables) - len({table[-1] for table in entry.tables})
        return len(entry.tables) * (pages_for(end) - len(entry.tables[0]))

    def _grow(self, entry: _Entry, end: int, turn: Turn) -> None:
        """Gives each beam pages of its own for the tokens up to `end`."""
        for table in entry.tables:
            if entry.cached % PAGE_SIZE and self.pages.is_shared(table[-1]):
                shared, table[-1:] = table[-1], self.pages.take(1)
                self.pages.release([shared])
                turn.copies.append((shared, table[-1]))
            table.extend(self.pages.take(pages_for(end) - len(table)))

    def _prefill(self, entry: _Entry, turn: Turn) -> None:
        ids = entry.to_prefill[entry.cached : entry.cached + turn.prefill_allowance]
        if not len(ids):
            return
        piece = Piece(ids, entry.cached, entry.tables[0])
        turn.pieces.append(piece)
        turn.prefill_allowance -= len(ids)
        entry.cached = piece.end
        # Later pieces of this turn may share them: each layer writes all its keys before it reads any.
        filled = slice(piece.start // PAGE_SIZE, piece.end // PAGE_SIZE)
        self.pages.publish(piece.table[filled], entry.keys[filled])

    def _decode(self, entry: _Entry, end: int, turn: Turn) -> None:
        request, steps = entry.request, end - entry.cached
        source = entry.row if entry.unseen else -1
        entry.row = turn.firsts[entry] = len(turn.rows)
        beams = entry.beams.live if entry.beams else [request.progress]
        for beam, table in zip(beams, entry.tables, strict=True):
            turn.rows.append(Row(request, beam.ids, source, entry.cached, steps, table))
        entry.cached = end
        entry.unseen += steps
