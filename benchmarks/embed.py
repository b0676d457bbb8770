"""From strings to a NumPy array: `embed` beside `SentenceTransformer.encode`. Prints JSON Lines.

    python -m benchmarks.embed                                             # on a GPU, in bfloat16
    python -m benchmarks.embed --models minilm --workloads queries passages --texts 512    # on a CPU, in float32

It needs no network: the models have random weights. Each side has a process of its own, and they are timed in turn.
The peer's batch size is the best of `--batch-sizes` on a sample. Our time excludes compiling, which `first_s` includes.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import checkpoint, corpus
from benchmarks.harness import ENCODERS, TEXTS

CHECKED = 256  # the embeddings that the two sides must agree on


def timed(run: Callable[[], np.ndarray], repeats: int = 1) -> tuple[float, np.ndarray]:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        embeddings = run()
        times.append(time.perf_counter() - start)
    return min(times), embeddings[:CHECKED]


class Side:
    """Lives in a worker process. `prepare` may run beside the other sides, and `measure` runs alone."""

    def __init__(self, model: str, folder: Path, args: argparse.Namespace) -> None:
        self.model_name, self.folder, self.args = model, folder, args
        self.texts = {name: corpus.texts(TEXTS[name].lengths, args.texts) for name in args.workloads}

    def prepare(self) -> None:
        raise NotImplementedError

    def measure(self, workload: str) -> tuple[dict[str, Any], np.ndarray]:
        raise NotImplementedError


class Ours(Side):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the sides share the GPU
        warnings.filterwarnings("ignore", ".* truncated to")
        checkpoint.write(self.model_name, self.folder)

    def prepare(self) -> None:
        import jax_ops

        self.model = jax_ops.load(self.folder, max_batch_tokens=self.args.max_batch_tokens)
        self.first = {name: timed(lambda t=texts: self.model.embed(t))[0] for name, texts in self.texts.items()}

    def measure(self, workload: str) -> tuple[dict[str, Any], np.ndarray]:
        import jax

        texts = self.texts[workload]
        seconds, embeddings = timed(lambda: self.model.embed(texts), self.args.repeats)
        facts = {
            "us": seconds * 1e6,
            "first_s": round(self.first[workload], 2),
            "tokens": sum(map(len, self.model.tokenize(texts))),
            "dtype": self.model.describe()["dtype"],
            "peak_bytes": (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
        }
        return facts, embeddings


class Peer(Side):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        import sentence_transformers  # noqa: F401 (slow, so it overlaps the writing of the checkpoint)

    def prepare(self) -> None:
        import torch
        from sentence_transformers import SentenceTransformer

        self.on_gpu = torch.cuda.is_available()
        dtype = torch.bfloat16 if self.on_gpu else torch.float32
        self.model = SentenceTransformer(str(self.folder), model_kwargs={"dtype": dtype})  # pools by the mean
        self.model.encode(next(iter(self.texts.values()))[:32])

    def measure(self, workload: str) -> tuple[dict[str, Any], np.ndarray]:
        import torch

        texts = self.texts[workload]
        sizes = self.args.batch_sizes or ([128, 256, 512, 1024] if self.on_gpu else [8, 16, 32, 64])
        sample = texts[: self.args.sample]
        trials = {n: timed(lambda n=n: self.model.encode(sample, batch_size=n))[0] for n in sizes if sizes[1:]}
        best = min(trials, key=trials.__getitem__, default=sizes[0])
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        seconds, embeddings = timed(lambda: self.model.encode(texts, batch_size=best), self.args.repeats)
        facts = {
            "us": seconds * 1e6,
            "batch_size": best,
            "sample_s": {size: round(seconds, 3) for size, seconds in trials.items()},
            "peak_bytes": torch.cuda.max_memory_allocated() if self.on_gpu else None,
        }
        return facts, embeddings


SIDES = {"jax_ops": Ours, "sentence-transformers": Peer}
_side: Any = None  # of this worker process


def _create(who: str, *args: Any) -> None:
    global _side
    _side = SIDES[who](*args)


def _call(method: str, *args: Any) -> Any:
    return getattr(_side, method)(*args)


def _wait(stage: str, futures: list[Future[Any]]) -> None:
    start, times = time.perf_counter(), []
    for future in futures:
        future.result()
        times.append(f"{time.perf_counter() - start:.0f}")
    print(f"the workers are {stage} after {', '.join(times)} s", file=sys.stderr, flush=True)


def rows(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    whos = ["jax_ops"] if args.no_torch else list(SIDES)
    with contextlib.ExitStack() as stack:
        folder, spawn = Path(stack.enter_context(tempfile.TemporaryDirectory())), multiprocessing.get_context("spawn")
        workers = {(m, who): stack.enter_context(ProcessPoolExecutor(1, spawn)) for m in args.models for who in whos}
        _wait("set up", [worker.submit(_create, who, m, folder / m, args) for (m, who), worker in workers.items()])
        _wait("loaded and warmed up", [worker.submit(_call, "prepare") for worker in workers.values()])
        for model, workload in itertools.product(args.models, args.workloads):
            ours, our_embeddings = workers[model, "jax_ops"].submit(_call, "measure", workload).result()
            yield {"name": f"embed/{model}/{workload}/jax_ops", "texts": args.texts, **ours}
            for who in whos[1:]:
                facts, embeddings = workers[model, who].submit(_call, "measure", workload).result()
                difference = float(abs(embeddings - our_embeddings).max() / abs(embeddings).max())
                facts |= {"times_ours": round(facts["us"] / ours["us"], 2), "difference": difference}
                if not difference < (1e-4 if ours["dtype"] == "float32" else 0.05):
                    facts["error"] = "the two sides give different embeddings"
                yield {"name": f"embed/{model}/{workload}/{who}", "texts": args.texts, **facts}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=ENCODERS, default=list(ENCODERS))
    parser.add_argument("--workloads", nargs="+", choices=TEXTS, default=["passages"])
    parser.add_argument("--texts", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=2, help="runs of each side, of which the fastest counts")
    parser.add_argument("--batch-sizes", nargs="+", type=int, help="for the peer")
    parser.add_argument("--sample", type=int, default=8192, help="texts on which the peer's batch size is chosen")
    parser.add_argument("--max-batch-tokens", type=int, help="for our side")
    parser.add_argument("--no-torch", action="store_true", help="time our side alone")
    failed = False
    for row in rows(parser.parse_args()):
        print(json.dumps(row), flush=True)
        failed |= "error" in row
    return failed


if __name__ == "__main__":
    sys.exit(main())
