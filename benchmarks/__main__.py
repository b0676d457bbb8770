"""Times our ops and models beside their peers on one GPU, and prints a JSON line for each row."""

import argparse
import contextlib
import importlib.metadata
import json
import os
import sys
from typing import Any


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", help="groups of targets.json, or globs on CASE/WHO with {a,b} choices (default: all)")
    add("--skip", action="append", default=[], metavar="GLOB", help="leave these rows out; may be repeated")
    add("--strong", action="store_true", help="only our side and the peers that compare.py insists on")
    add("--no-torch", action="store_true", help="only the rows written in JAX")
    add("--kernels", action="store_true", help="also give the device time of each kernel in our rows")
    add("--list", action="store_true", help="print the chosen names and stop")
    add("--smoke", action="store_true", help="tiny sizes on the CPU, to see that the code runs")
    add("-o", "--output", metavar="FILE", help="also append the lines to this file")
    add("-j", "--jobs", type=int, default=len(os.sched_getaffinity(0)), help="rows prepared at once (default: cores)")
    add("--prepare-seconds", type=float, default=3600, metavar="S", help="after this, time what is ready and stop")
    return parser.parse_args()


def versions() -> dict[str, str]:
    found = {}
    for package in ("jax", "torch", "transformers"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def report(result: dict[str, Any], path: str | None) -> None:
    if path:
        with open(path, "a") as file:
            print(json.dumps(result), file=file)
    kernels = result.pop("kernels", [])
    print(json.dumps(result), flush=True)
    for kernel in kernels[:20]:
        print(f"{kernel['us']:10.1f} µs {kernel['launches']:6g} x  {kernel['kernel'][:120]}", file=sys.stderr)


def main() -> int:
    arguments = parse_arguments()
    # The workers inherit these. They share the GPU's memory and the cores.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")
    os.environ.update(TORCHINDUCTOR_VEC_ISA_OK="1")  # or each worker compiles probes for CPU code that it never makes
    if arguments.smoke:
        os.environ.update(BENCHMARKS_SMOKE="1", JAX_PLATFORMS="cpu")
    from benchmarks.harness import rows, runner  # only now, because the sizes depend on the environment

    chosen = rows.select(rows.discover(not arguments.no_torch), arguments.patterns, arguments.skip, arguments.strong)
    if not chosen:
        sys.exit(f"no row matches {' '.join(arguments.patterns)}; --list alone shows them all")
    if arguments.list:
        print(*(address.name for address in chosen), sep="\n")
        return 0
    gpu = ["none: a smoke run"] if arguments.smoke else runner.query_gpu("name")
    if not gpu:
        sys.exit("the benchmarks need an NVIDIA GPU; --smoke tries their code on the CPU")

    report({"gpu": gpu[0], **versions()}, arguments.output)
    failed = False
    for result in runner.run(chosen, runner.Options(arguments.jobs, arguments.prepare_seconds, arguments.kernels)):
        failed |= "error" in result
        report(result, arguments.output)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
