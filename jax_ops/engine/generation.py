"""The host's side of generation: it checks the request, and fits prompts into batches of a few fixed shapes."""

import contextlib
import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jax_ops._core import Implementation, gpus
from jax_ops.engine import decoding
from jax_ops.engine.compiling import compile_all
from jax_ops.engine.protocol import LanguageModel, PromptIds
from jax_ops.engine.requests import RecordError, as_count, warn_caller
from jax_ops.engine.search import NO_TOKEN, BeamSearch, Prompts, Sampling, Search

_MOST_PROMPTS = 256  # that are read ahead and run together
_LEAST_CAPACITY, _CAPACITIES = 256, 4  # of a row's cache; each capacity compiles two programs
_CPU_CACHE_BYTES = 1 << 30


class _Pace(NamedTuple):
    """How much a device is given at once."""

    prefill_tokens: int
    steps_between_checks: int
    products_in_a_call: int  # a fraction of a second, as nothing can stop a call that has begun
    free_rows: int  # fewer rows take no less time, because a step waits for its weights


_Programs = tuple[Callable[..., decoding.State], Callable[..., decoding.State]]  # `start` and `advance`, with a plan

_CPU_PACE = _Pace(256, 1, 1 << 33, 8)
_GPU_PACE = _Pace(4096, 8, 1 << 45, 128)
_PADDING_GPU_PACE = _Pace(256, 8, 1 << 40, 16)  # without our kernels, a prefill's memory is rows x tokens x capacity


@dataclasses.dataclass(frozen=True)
class Settings:
    max_new_tokens: int = 64
    num_beams: int = 1
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0
    eos_ids: Sequence[int] | None = None

    def __post_init__(self) -> None:
        counts = ["max_new_tokens", "num_beams"]
        if self.top_k is not None:
            counts.append("top_k")
        for name in counts:
            object.__setattr__(self, name, as_count(name, getattr(self, name)))
        if not isinstance(self.temperature, numbers.Real) or not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be a number from 0 on, got {self.temperature!r}")
        if self.top_p is not None and not (isinstance(self.top_p, numbers.Real) and 0 < self.top_p <= 1):
            raise ValueError(f"top_p must be a number above 0 and up to 1, got {self.top_p!r}")
        if not isinstance(self.seed, numbers.Integral) or self.seed < 0:
            raise ValueError(f"seed must be a whole number from 0 on, got {self.seed!r}")
        if self.num_beams > 1 and self.temperature:
            raise ValueError(f"beam search does not sample: num_beams = {self.num_beams} needs temperature 0")
        if not self.temperature and (ignored := [name for name in ("top_k", "top_p") if getattr(self, name)]):
            warn_caller(f"without a temperature above 0 nothing is sampled, so {' and '.join(ignored)} will not count")

    def search(self, default_eos_ids: tuple[int, ...]) -> Search:
        eos_ids = default_eos_ids if self.eos_ids is None else tuple(np.ravel(self.eos_ids).tolist())
        if self.num_beams > 1:
            return BeamSearch(eos_ids, self.num_beams, _power_of_two(self.max_new_tokens))
        if not self.temperature:
            return Sampling(eos_ids)
        least = float(np.finfo(np.float32).tiny)  # anything smaller would be 0 on the device
        top_p = None if self.top_p in (None, 1) else max(float(self.top_p or 0), least)
        return Sampling(eos_ids, max(float(self.temperature), least), top_p, self.top_k)


class Generator:
    """Continues lists of ids. It keeps only programs between calls, so threads may share it.

    Args:
        stays_on_device: The weights lie on one, and no mesh or default device that a caller has set counts.

    Attributes:
        budget: The most cache slots, rows times capacity, that a batch of several prompts may take.
    """

    def __init__(
        self,
        model: LanguageModel,
        budget: int | None = None,
        implementation: Implementation = None,
        *,
        stays_on_device: bool = False,
    ) -> None:
        self.limits = model.limits
        self._weights, structure = jax.tree.flatten(model)
        device = _device_of(self._weights[0])
        self._on_device = functools.partial(_alone_on, device) if stays_on_device else contextlib.nullcontext
        self._compiled: dict[tuple[tuple[int, int], Search], _Programs] = {}
        pace = _CPU_PACE if device.platform == "cpu" else _GPU_PACE if gpus.run_kernels([device]) else _PADDING_GPU_PACE
        self._pace = pace
        self._plan = decoding.Plan(structure, implementation, pace.prefill_tokens, pace.steps_between_checks)
        if budget is None:
            budget = self._default_budget(device)
        self.budget = as_count("max_batch_tokens", budget)

    def check(self, index: int, ids: PromptIds, prefix: PromptIds = ()) -> np.ndarray:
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
        return np.concatenate([prefix, ids]).astype(np.int32)

    def run(
        self,
        bursts: Iterable[Iterable[np.ndarray]],
        settings: Settings,
        *,
        soft_rows: jax.Array | None = None,
        watch: Callable[[list[int]], None] | None = None,
    ) -> Iterator[tuple[np.ndarray, list[int]]]:
        """Each prompt with its new ids, in order. `watch` sees those of a lone prompt as they grow.

        The prompts of one burst are finished before the next burst is asked for.
        """
        search, cut_short = settings.search(self.limits.eos_ids), 0
        for window, most_rows in _windows(bursts):
            results: dict[int, list[int]] = {}
            # Longest first, with equal prompts side by side so that they share a batch.
            waiting = sorted(window, key=lambda index: (-len(window[index]), window[index].tobytes()))
            while waiting:
                capacity = self._capacity(len(window[waiting[0]]) + settings.max_new_tokens - 1)
                rows = self._rows(most_rows, capacity, search)
                batch, waiting = {index: window[index] for index in waiting[:rows]}, waiting[rows:]
                with self._on_device():
                    results |= self._run_batch(batch, (rows, capacity), settings, search, soft_rows, watch)
            for index, prompt in window.items():
                new_ids = results[index]
                cut_short += len(new_ids) < settings.max_new_tokens and new_ids[-1] not in search.eos_ids
                yield prompt, new_ids
        if cut_short:
            limit = self.limits.max_length
            warn_caller(f"{cut_short} of the continuations stopped at the model's limit of {limit} tokens")

    def warm_up(self, settings: Settings) -> None:
        """Compiles every program that `run` may need with these settings and no soft prompt, and runs none."""
        search, limit = settings.search(self.limits.eos_ids), self.limits.max_length
        capacities = [self._capacity(settings.max_new_tokens)]
        while capacities[-1] < limit:
            capacities.append(self._capacity(capacities[-1] + 1))
        counts = [1 << doublings for doublings in range(_MOST_PROMPTS.bit_length())]
        wanted = {((self._rows(count, each, search), each), search) for count in counts for each in capacities}
        keys = list(wanted - self._compiled.keys())

        def lower(shape: tuple[int, int]) -> tuple[jax.stages.Lowered, jax.stages.Lowered]:
            prompts, ids = _fill({}, shape, settings)
            start = decoding.start.lower(self._plan, self._weights, search, prompts, ids, None)
            return start, decoding.advance.lower(
                self._plan, self._weights, search, prompts, start.out_info, np.int32(1)
            )

        with self._on_device():
            programs = compile_all(program for shape, _ in keys for program in lower(shape))
        self._compiled.update(zip(keys, zip(programs[::2], programs[1::2], strict=True), strict=True))

    def _rows(self, most_rows: int, capacity: int, search: Search) -> int:
        return max(1, min(most_rows, self.budget // (capacity * search.width)))

    def _run_batch(
        self,
        batch: dict[int, np.ndarray],
        shape: tuple[int, int],
        settings: Settings,
        search: Search,
        soft_rows: jax.Array | None,
        watch: Callable[[list[int]], None] | None,
    ) -> dict[int, list[int]]:
        prompts, ids = _fill(batch, shape, settings)
        arguments = (self._weights, search, prompts)
        start, advance = self._compiled.get((shape, search)) or (
            functools.partial(decoding.start, self._plan),
            functools.partial(decoding.advance, self._plan),
        )

        watch = watch if search.width == 1 else None  # the best beam is known only in the end
        steps = np.int32(1 if watch else self._steps_in_a_call(shape[0] * search.width))
        state = start(*arguments, ids, soft_rows)
        while _is_running(state):
            if watch:
                watch(_new_ids(state)[0])
            state = advance(*arguments, state, steps)
        return dict(zip(batch, _new_ids(state), strict=False))

    def _steps_in_a_call(self, rows: int) -> int:
        products = sum(weight.size for weight in self._weights) * max(rows, self._pace.free_rows)
        return max(1, min(self._pace.products_in_a_call // products, self.limits.max_length))

    def _capacity(self, tokens: int) -> int:
        """Attention follows the real lengths, so the room to spare costs only memory."""
        limit, capacity = self.limits.max_length, _LEAST_CAPACITY
        growth = max(4, math.ceil((limit / capacity) ** (1 / (_CAPACITIES - 1))))
        while capacity < min(tokens, limit):
            capacity *= growth
        return min(capacity, limit)

    def _default_budget(self, device: jax.Device) -> int:
        """A quarter of the memory that the weights leave: prefill holds the keys and values twice for a moment."""
        limits, memory = self.limits, (device.memory_stats() or {}).get("bytes_limit")
        room = (memory - sum(weight.nbytes for weight in self._weights)) // 4 if memory else _CPU_CACHE_BYTES
        return max(1, room // (2 * limits.num_layers * math.prod(limits.cache_row) * limits.dtype.itemsize))


def _fill(batch: dict[int, np.ndarray], shape: tuple[int, int], settings: Settings) -> tuple[Prompts, np.ndarray]:
    """What is fixed for the prompts, on the device, and their padded ids."""
    rows, capacity = shape
    ids, lengths, seeds = np.zeros(shape, np.int32), np.zeros(rows, np.int32), np.zeros((rows, 2), np.uint32)
    for row, (index, prompt) in enumerate(batch.items()):
        ids[row, : len(prompt)], lengths[row] = prompt, len(prompt)
        if settings.temperature:  # by its place in the call, so that a sample does not depend on the batching
            seeds[row] = np.random.SeedSequence(settings.seed, spawn_key=[index]).generate_state(2)
    allowed = np.minimum(capacity + 1 - lengths, min(settings.max_new_tokens, capacity))
    return jax.device_put(Prompts(lengths, allowed, seeds)), ids  # type: ignore[arg-type]


@contextlib.contextmanager
def _alone_on(device: jax.Device) -> Iterator[None]:
    with jax.set_mesh(None), jax.default_device(device):
        yield


def _device_of(weight: jax.Array | np.ndarray) -> jax.Device:
    return weight.addressable_shards[0].device if isinstance(weight, jax.Array) else jax.local_devices()[0]


def _windows(bursts: Iterable[Iterable[np.ndarray]]) -> Iterator[tuple[dict[int, np.ndarray], int]]:
    """The prompts that run together, by their place in the call, and the most rows that a batch of them may have.

    That is the same throughout a burst, so that its last few prompts compile nothing new.
    """
    place = 0
    for burst in bursts:
        prompts, most_rows = iter(burst), 0
        while window := dict(enumerate(itertools.islice(prompts, _MOST_PROMPTS), place)):
            place += len(window)
            most_rows = most_rows or _power_of_two(len(window))
            yield window, most_rows


def _is_running(state: decoding.State) -> bool:
    return bool(np.array(state.progress.lengths.block_until_ready()).any())  # Ctrl-C cannot end NumPy's own wait


def _new_ids(state: decoding.State) -> list[list[int]]:
    return [row[row != NO_TOKEN].tolist() for row in np.array(state.progress.ids)]


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
