#!/usr/bin/env bash
# Installs a wheel, an sdist and the last commit, each into a new environment outside the checkout, and embeds with each.
# Between them they cover the three ways to compile: this machine's nvcc, none, and nvcc from wheels.
# Usage: tests/install.sh PYTHON, for a Python that has the `build` package.
set -euo pipefail
unset PYTHONPATH JAX_OPS_NVCC
python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

fail() { echo "FAILED: $*" >&2; exit 1; }
logged() { "$@" > log 2>&1 || { tail -n 40 log; fail "$*"; }; }

# check REQUIREMENT KERNELS: installs, then expects `jax-ops info` to list exactly those kernels.
check() {
  echo "== pip install $1"
  "$python" -m venv --clear env
  logged env/bin/pip install --verbose --no-compile "$1"
  [ "$2" != cpu ] || [[ $1 = *.whl ]] || grep -q "CPU kernels only" log || fail "the build did not say that it has no CUDA"
  env/bin/jax-ops info | tee info
  grep -Eq "^kernels: +$2( \(.*)?$" info || fail "expected the kernels: $2"
  ls env/lib/python*/site-packages/jax_ops/py.typed > /dev/null
  printf 'A cat sleeps.\nThe kitten naps.\nInterest rates rose.\n' |
    env/bin/jax-ops embed sentence-transformers/all-MiniLM-L6-v2 -o embeddings.npy
  env/bin/python -c '
import numpy
cat, kitten, rates = numpy.load("embeddings.npy")
print(f"similarity of cat and kitten {cat @ kitten:.2f}, of cat and rates {cat @ rates:.2f}")
assert cat.shape == (384,) and cat @ kitten > 0.5 > 0.2 > cat @ rates'
}

echo "== building an sdist, and a wheel from it"
logged "$python" -m build --outdir dist "$checkout"
if command -v "${CUDACXX:-nvcc}" "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc" > /dev/null; then built="cpu, cuda"; else built=cpu; fi

check dist/*.whl "$built"
JAX_OPS_NVCC=none check dist/*.tar.gz cpu
# One architecture shows that this compiler works, in half the time.
JAX_OPS_NVCC=wheels CMAKE_ARGS=-DCMAKE_CUDA_ARCHITECTURES=90a-real check "git+file://$checkout" "cpu, cuda"
echo "3 passed, 0 failed"
