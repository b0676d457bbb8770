#!/usr/bin/env bash
# Runs the tests that reach our kernels under compute-sanitizer. Usage: sanitize.sh PYTHON [pytest's arguments]
set -uo pipefail
cd "$(dirname "$0")/.."
python=$1
shift

export PATH="$PATH:/usr/local/cuda/bin"
export XLA_PYTHON_CLIENT_ALLOCATOR=platform # memcheck cannot see an overrun inside XLA's pool
unset XLA_FLAGS                             # it needs those of conftest.py
export JAX_COMPILATION_CACHE_DIR=${JAX_COMPILATION_CACHE_DIR:-build/sanitize/programs} # for the second tool
export JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0
tests=(tests/ops/test_{contract,backward,key_edges,gpu_paths}.py)
# The cases that are huge only to test indexing take racecheck too long.
declare -A selection=([memcheck]="" [racecheck]="not (many and sequences) and not 32768")
# One sanitizer cannot follow pytest-xdist's workers, so each shard has a sanitizer of its own.
shards=$(($(nproc) < 16 ? $(nproc) : 16))
mkdir -p build/sanitize

status=0
for tool in memcheck racecheck; do
  processes=()
  for ((shard = 0; shard < shards; ++shard)); do
    compute-sanitizer --tool "$tool" --kernel-name kns=jax_ops --error-exitcode 1 \
      "$python" -m pytest --quiet --require-gpu --shard "$shard/$shards" -k "${selection[$tool]}" "${tests[@]}" "$@" \
      > "build/sanitize/$tool-$shard.log" 2>&1 &
    processes+=($!)
  done
  for shard in "${!processes[@]}"; do
    log=build/sanitize/$tool-$shard.log
    if wait "${processes[shard]}"; then
      echo "$tool $shard: $(tail -n 2 "$log" | tr '\n' ' ')"
    else
      status=1
      tail -n 40 "$log"
      echo "$tool $shard: FAILED; all of it is in $log"
    fi
  done
done
exit $status
