// A counting sort of tiles by their number of key steps, in one block. The order within a bucket varies from
// run to run; attention's results do not depend on it.
#include "attention/schedule.h"
#include "common/launch.cuh"

namespace jax_ops {
namespace {

constexpr int kThreads = 512;
constexpr int kBuckets = 32;

__device__ int Bucket(int keys) { return kBuckets - 1 - min(CeilDiv(keys, kTileRows), kBuckets - 1); }

__global__ void __launch_bounds__(kThreads) ListTiles(Schedule schedule, Offsets queries, Offsets keys) {
  // Unsigned and clamped, because wrong offsets can describe any number of tiles.
  __shared__ unsigned sizes[kBuckets], cursors[kBuckets];
  if (threadIdx.x < kBuckets) sizes[threadIdx.x] = 0;
  __syncthreads();
  for (int b = threadIdx.x; b < queries.batch; b += kThreads) {
    atomicAdd(&sizes[Bucket(keys[b].length)], CeilDiv(queries[b].length, kTileRows));
  }
  __syncthreads();
  if (threadIdx.x < kBuckets) {
    unsigned before = 0;
    for (int bucket = 0; bucket < threadIdx.x; ++bucket) before += sizes[bucket];
    cursors[threadIdx.x] = before;
    if (threadIdx.x == kBuckets - 1) *schedule.count = min(before + sizes[threadIdx.x], schedule.capacity);
  }
  __syncthreads();
  for (int b = threadIdx.x; b < queries.batch; b += kThreads) {
    const Sequence q = queries[b], k = keys[b];
    const int tiles = CeilDiv(q.length, kTileRows);
    unsigned slot = atomicAdd(&cursors[Bucket(k.length)], tiles);
    // Backwards, because under a causal mask the last tile sees the most keys.
    for (int tile = tiles - 1; tile >= 0 && slot < schedule.capacity; --tile) {
      const int row = tile * kTileRows;
      schedule.tiles[slot++] = {.first_query = static_cast<int>(q.start) + row,
                                .queries = min(kTileRows, q.length - row),
                                .first_key = static_cast<int>(k.start),
                                .keys = k.length,
                                .position = row + k.length - q.length,
                                .couple_queries = min(2 * kTileRows, q.length - tile / 2 * 2 * kTileRows),
                                .is_second = tile % 2};
    }
  }
}

}  // namespace

void Fill(const Cuda& cuda, const Schedule& schedule, const Offsets& queries, const Offsets& keys) {
  Launch(cuda, ListTiles, {1, kThreads}, schedule, queries, keys);
}

}  // namespace jax_ops
