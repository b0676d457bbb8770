// A counting sort of tiles by how much they visit, in one block. The order within a bucket varies from run to
// run; attention's results do not depend on it.
#include "attention/schedule.h"
#include "common/launch.cuh"

namespace jax_ops {
namespace {

constexpr int kThreads = 1024, kWarps = kThreads / 32;
constexpr int kBuckets = 64;
// Neighbouring tiles stay together in the list, so that they run at once and share what they visit in L2.
constexpr int kChunkRows = 8 * kTileRows;

// Four buckets to each doubling, read off a float's bits. Bucket 0 is the costliest.
__device__ int Bucket(int visited_rows) {
  const float steps = CeilDiv(visited_rows, kTileRows) + 1;
  return max(0, kBuckets - 1 - ((__float_as_int(steps) - __float_as_int(1.f)) >> 21));
}

// Rows that follow each other in a sequence, or in its padding.
struct Stretch {
  int start, length;
  int shift;  // row i stands at position i + shift among the others
  int first_other, others;
  bool is_padding;

  __device__ Tile TileAt(int index) const {
    const int pair_index = index / (2 * kTileRows) * (2 * kTileRows);
    return {.first_row = start + index,
            .rows = min(kTileRows, length - index),
            .index = index,
            .position = index + shift,
            .first_other = first_other,
            .others = others,
            .pair_rows = min(2 * kTileRows, length - pair_index),
            .is_padding = is_padding};
  }
};

// Calls visit(stretch, index of its first row, tiles, bucket) for this thread's share of the chunks. Where
// sequences are few, several threads share each.
template <class Visit>
__device__ void ForEachChunk(const Layout& layout, const Window& window, bool by_key, Visit visit) {
  const int sharers_log2 = max(0, __clz(layout.size()) - __clz(kThreads - 1));
  const int sharers = 1 << sharers_log2, sharer = threadIdx.x & (sharers - 1);
#pragma unroll 1
  for (int i = threadIdx.x >> sharers_log2; i < layout.size(); i += kThreads) {
    const Span span = layout[i];
    const Extent own = by_key ? span.keys : span.queries, other = by_key ? span.queries : span.keys;
    const Stretch real{own.start, own.length, by_key ? -span.shift : span.shift, other.start, other.length};
    const Stretch padding{.start = own.start + own.length, .length = own.padding, .is_padding = true};
    const int real_chunks = CeilDiv(real.length, kChunkRows);
#pragma unroll 1
    for (int chunk = sharer; chunk < real_chunks + CeilDiv(padding.length, kChunkRows); chunk += sharers) {
      const Stretch stretch = chunk < real_chunks ? real : padding;
      const int first = (stretch.is_padding ? chunk - real_chunks : chunk) * kChunkRows;
      const int tiles = CeilDiv(min(kChunkRows, stretch.length - first), kTileRows);
      const auto cost = [&](int tile) {
        return stretch.TileAt(first + tile * kTileRows).Visits(window).size();
      };
      visit(stretch, first, tiles, Bucket(max(cost(0), cost(tiles - 1))));
    }
  }
}

// Called by one warp. Turns the buckets' sizes into their first places, and returns the sum.
__device__ unsigned Accumulate(unsigned (&buckets)[kBuckets]) {
  static_assert(kBuckets == 2 * 32);
  const int lane = threadIdx.x;
  const unsigned first = buckets[2 * lane], both = first + buckets[2 * lane + 1];
  unsigned end = both;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const unsigned before = __shfl_up_sync(~0u, end, distance);
    if (lane >= distance) end += before;
  }
  buckets[2 * lane] = end - both, buckets[2 * lane + 1] = end - both + first;
  return __shfl_sync(~0u, end, 31);
}

// Lists the rows at which a run of equal segment ids starts, and returns their number.
__device__ int FindRuns(const Layout& layout, int* starts) {
  constexpr int kLoadsInFlight = 8;
  __shared__ int counts[kWarps];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, rows = layout.query_rows();
  const int share = CeilDiv(rows, kThreads * kLoadsInFlight) * 32 * kLoadsInFlight;
  const auto sweep = [&](int found, bool writes) {
    for (int first = warp * share + lane; first < (warp + 1) * share; first += 32 * kLoadsInFlight) {
      bool is_start[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i)
        is_start[i] = layout.StartsRun(min(first + 32 * i, rows - 1)) & (first + 32 * i < rows);
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const unsigned votes = __ballot_sync(~0u, is_start[i]);
        if (writes && is_start[i]) starts[found + __popc(votes & ((1u << lane) - 1))] = first + 32 * i;
        found += __popc(votes);
      }
    }
    return found;
  };
  const int own_count = sweep(0, false);
  if (lane == 0) counts[warp] = own_count;
  __syncthreads();
  sweep(__reduce_add_sync(~0u, lane < warp ? counts[lane] : 0), true);
  return __reduce_add_sync(~0u, counts[lane]);
}

// `window` is the one of the side that is listed.
template <bool kHasSegments>
__global__ void __launch_bounds__(kThreads, 1)
    ListTiles(Schedule schedule, Layout layout, Window window, bool by_key, int* run_starts) {
  // Unsigned and clamped, because wrong offsets can describe any number of tiles.
  __shared__ unsigned buckets[kBuckets];
  if (threadIdx.x < kBuckets) buckets[threadIdx.x] = 0;
  if constexpr (kHasSegments) layout.SetRuns(run_starts, FindRuns(layout, run_starts));
  const bool later_tiles_visit_more = window.left > window.right;
  // The first pass counts and the second writes. They share their code, since fetching that takes most of the
  // kernel's time.
#pragma unroll 1
  for (bool writes = false;; writes = true) {
    __syncthreads();
    ForEachChunk(layout, window, by_key, [&](const Stretch& stretch, int first, int tiles, int bucket) {
      const unsigned slot = atomicAdd(&buckets[bucket], tiles);
#pragma unroll 1
      for (int i = 0; writes && i < tiles && slot + i < schedule.capacity; ++i)
        schedule.tiles[slot + i] =
            stretch.TileAt(first + (later_tiles_visit_more ? tiles - 1 - i : i) * kTileRows);
    });
    if (writes) return;
    __syncthreads();
    if (threadIdx.x < 32) {
      const unsigned count = Accumulate(buckets);
      if (threadIdx.x == 0) *schedule.count = min(count, schedule.capacity);
    }
  }
}

}  // namespace

void Fill(const Cuda& cuda, const Schedule& schedule, const Layout& layout, const Window& window, bool by_key,
          int* run_starts) {
  Launch(cuda, layout.has_segments() ? ListTiles<true> : ListTiles<false>, {1, kThreads}, schedule, layout,
         by_key ? window.Mirrored() : window, by_key, run_starts);
}

}  // namespace jax_ops
