"""The caller's side of generation: it checks the prompts, deals them to the devices, and keeps the results in order."""

import collections.abc
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import numpy as np

from jax_ops._core import Implementation
from jax_ops.engine.generation.programs import Plan
from jax_ops.engine.generation.replica import Replica
from jax_ops.engine.generation.request import Call, Continuation, Ids, Request, StopRule
from jax_ops.engine.generation.settings import Settings
from jax_ops.engine.generation.sizes import Sizes
from jax_ops.engine.generation.worker import Worker
from jax_ops.engine.protocol import LanguageModel, PromptIds
from jax_ops.engine.requests import RecordError, warn_caller

# For each row that the devices have: the prompts of a call that are unfinished, and those not yet handed back.
_UNFINISHED_A_ROW, _HELD_A_ROW = 2, 16
_DEAL = 16  # so many rows take hardly longer than one, so a device gets them before the next is used


class Generator:
    """Continues lists of ids. Threads that share it share its batches.

    Args:
        devices: Each runs a copy of the model. With None, it runs where its weights are.

    Attributes:
        budget: The most tokens in the pool of a device, unless one prompt needs more.
    """

    def __init__(
        self,
        model: LanguageModel,
        budget: int | None = None,
        implementation: Implementation = None,
        *,
        devices: Sequence[jax.Device] | None = None,
    ) -> None:
        self.limits = model.limits
        weights, structure = model.flattened()
        plan = Plan(structure, implementation)
        first_device = devices[0] if devices else _device_of(weights[0])
        self._sizes = sizes = Sizes(self.limits, first_device, sum(map(_bytes_on_a_device, weights)), budget)
        self._workers = [Worker(Replica(self.limits, plan, weights, device, sizes)) for device in devices or [None]]
        self.budget = sizes.budget

    def check(self, index: int, ids: PromptIds, settings: Settings, prefix: PromptIds = ()) -> Ids:
        """Prompt number `index` as `run` takes it, after the ids of its soft prompt."""
        limits, ids = self.limits, np.asarray(ids)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise RecordError("prompts", index, f"must be a list of ids, got {ids.dtype}{list(ids.shape)}")
        if not len(prefix) + len(ids):
            if not limits.start_ids:
                raise RecordError("prompts", index, "is empty, and the model has no bos_token_id to start from")
            ids = np.array(limits.start_ids)
        if (wrong := ids[(ids < 0) | (ids >= limits.vocab_size)]).size:
            raise RecordError("prompts", index, f"has the id {wrong[0]}, but vocab_size is {limits.vocab_size}")
        if (length := len(prefix) + len(ids)) > limits.max_length:
            raise RecordError("prompts", index, f"has {length} tokens, but the model's limit is {limits.max_length}")
        prompt = np.concatenate([prefix, ids]).astype(np.int32)
        self._sizes.check_room(Request(Call(settings, frozenset()), index, prompt, limits.max_length))
        return prompt

    def run(
        self,
        bursts: Iterable[Iterable[Ids]],
        settings: Settings,
        *,
        stop: StopRule | None = None,
        watch: Callable[[list[int]], None] | None = None,
    ) -> collections.abc.Generator[tuple[Ids, Continuation], None, None]:
        """Each prompt with its continuation, in order. `watch` sees the new ids of a lone prompt as they grow.

        The prompts of one burst are finished before the next burst is asked for.
        """
        eos_ids = self.limits.eos_ids if settings.eos_ids is None else np.ravel(settings.eos_ids).tolist()
        call, places, cut_short = Call(settings, frozenset(eos_ids), stop), itertools.count(), 0
        limit = self.limits.max_length
        try:
            for burst in bursts:
                for request in self._finish((Request(call, next(places), prompt, limit) for prompt in burst), watch):
                    result = request.progress
                    cut_short += result.finish_reason == "length" and len(result.ids) < settings.max_new_tokens
                    yield request.prompt, result
        finally:
            call.is_cancelled = True
            for worker in self._workers:
                worker.tidy()
        if cut_short:
            warn_caller(f"{cut_short} of the continuations stopped at the model's limit of {limit} tokens")

    def warm_up(self) -> None:
        for worker in self._workers:
            worker.replica.warm_up()

    def _finish(self, requests: Iterator[Request], watch: Callable[[list[int]], None] | None) -> Iterator[Request]:
        rows = len(self._workers) * max(self._sizes.pace.batch_sizes)
        held: collections.deque[Request] = collections.deque()
        unfinished: dict[Request, Worker] = {}
        while True:
            room = min(_UNFINISHED_A_ROW * rows - len(unfinished), _HELD_A_ROW * rows - len(held))
            for request in list(itertools.islice(requests, room)):
                held.append(request)
                unfinished[request] = self._submit(request)
            if not held:
                return
            for worker in dict.fromkeys(unfinished.values()):
                worker.advance()
            unfinished = {request: worker for request, worker in unfinished.items() if not request.is_over}
            if watch and (progress := held[0].progress).finish_reason is None:
                watch(progress.ids)
            while held and held[0] not in unfinished:
                yield held.popleft()

    def _submit(self, request: Request) -> Worker:
        worker = min(self._workers, key=lambda worker: worker.load // _DEAL)
        worker.submit(request)
        return worker


def _device_of(weight: jax.Array | np.ndarray) -> jax.Device:
    return weight.addressable_shards[0].device if isinstance(weight, jax.Array) else jax.local_devices()[0]


def _bytes_on_a_device(weight: jax.Array | np.ndarray) -> int:
    shape = weight.sharding.shard_shape(weight.shape) if isinstance(weight, jax.Array) else weight.shape
    return math.prod(shape) * weight.dtype.itemsize
