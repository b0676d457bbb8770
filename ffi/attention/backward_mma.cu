// Attention's gradients on sm_80's tensor cores. A block of four warps owns a tile of one head, and a warp 16
// of its rows. The visited rows load a step ahead. score_gradients.cuh has the arithmetic.
#include "attention/score_gradients.cuh"
#include "attention/tiles_mma.cuh"

namespace jax_ops {
namespace {

template <int kSize>
struct Storage {
  // Visited rows, as the registers allow; and the largest head must fit the 99 KB of the smaller GPUs.
  static constexpr int kStep = kSize > 128 ? 16 : 32;
  // The sums of a wider head are cut into slices, with a block for each.
  static constexpr int kColumns = kSize < 128 ? kSize : 128, kSlices = kSize / kColumns;

  SharedTile<kTileRows, kSize> own[2];
  union {
    SharedTile<kStep, kSize> visited[2][2];
    SharedTile<kTileRows, kSize> out;  // by query, before the first step
  };
  VisitedStates<kStep> states[2];
};

// Calls body(tile, destination) for this block's share of the work.
template <int kSize, class Body>
__device__ void ForEachJob(const Schedule& schedule, int heads, Body body) {
  using S = Storage<kSize>;
  for (int64_t job = blockIdx.x; job < int64_t{*schedule.count} * heads * S::kSlices; job += gridDim.x) {
    const Tile tile = schedule.tiles[job / S::kSlices / heads];
    const int head = job / S::kSlices % heads, first_column = job % S::kSlices * S::kColumns;
    __syncthreads();  // the last job is done with the shared tiles
    body(tile, Destination{tile.first_row, tile.rows, head, first_column});
  }
}

// Calls load(stage, first) a step ahead of use(stage, first), for the steps over `visits`.
template <int kStep, class Load, class Use>
__device__ void ForEachStep(Range visits, Load load, Use use) {
  int stage = 0;
#pragma unroll 1
  for (int first = visits.begin - kStep; first < visits.end; first += kStep, stage ^= 1) {
    if (first + kStep < visits.end) load(stage, first + kStep);
    CommitCopies();
    if (first >= visits.begin) use(stage ^ 1, first);
    AwaitCopies();
    __syncthreads();
  }
}

constexpr int ResidentBlocks(int head_size) { return head_size > 64 ? 2 : head_size > 32 ? 3 : 4; }

template <class T, int kSize, bool kIsPlain>
__global__ void __launch_bounds__(kMmaThreads, ResidentBlocks(kSize))
    MmaGradientsByQuery(const __grid_constant__ AttentionBackward op, Schedule schedule) {
  using S = Storage<kSize>;
  S& shared = *SharedStorage<S>();
  auto &q = shared.own[0], &d_out = shared.own[1];
  ForEachJob<kSize>(schedule, op.heads, [&](const Tile& tile, const Destination& rows) {
    const Range keys = tile.Visits(op.variant.window);
    const bool has_rows = threadIdx.x / 32 * 16 < tile.rows;
    const Destination queries{tile.first_row, tile.is_padding ? 0 : tile.rows, rows.head};
    GradientsByQuery<S::kStep / 8, kIsPlain> gradients(op, queries, rows.first_column == 0);
    float2 products = {};
    if (keys.size() > 0) {
      CopyTile(q, op.q, tile.first_row, tile.rows, rows.head);
      CopyTile(d_out, op.d_out, tile.first_row, tile.rows, rows.head);
      CopyTile(shared.out, op.out, tile.first_row, tile.rows, rows.head);
      CommitCopies();
      AwaitCopies();
      __syncthreads();
      products = RowProducts<T>(d_out, shared.out);
      __syncthreads();
    }
    gradients.Begin(queries, products);
    Fragment<S::kColumns / 8> d_q = {};

    const int kv_head = rows.head / op.group;
    const auto load = [&](int stage, int first) {
      CopyTile(shared.visited[stage][0], op.k, tile.first_other + first, keys.end - first, kv_head);
      CopyTile(shared.visited[stage][1], op.v, tile.first_other + first, keys.end - first, kv_head);
    };
    ForEachStep<S::kStep>(keys, load, [&](int stage, int first) {
      if (!has_rows) return;
      const auto& [k, v] = shared.visited[stage];
      const Patch patch{tile.position, first, keys.end};
      Fragment<S::kStep / 8> scores, d_scores;
      MultiplyWithMma<T>(scores, q, k);
      MultiplyWithMma<T>(d_scores, d_out, v);
      Factors<S::kStep / 8> factors;
      const auto accumulate = [&] {
        AccumulateWithMma<T>(d_q, factors, shared.visited[stage][0], rows.first_column);
      };
      gradients.template Step<T>(factors, scores, d_scores, patch, first + S::kStep >= keys.end, accumulate);
    });
    gradients.Finish(queries);
    StoreRows<T, true>(d_q, {op.variant.scale, op.variant.scale}, q, op.d_q, rows);
  });
}

template <class T, int kSize, bool kIsPlain>
__global__ void __launch_bounds__(kMmaThreads, ResidentBlocks(kSize))
    MmaGradientsByKey(const __grid_constant__ AttentionBackward op, Schedule schedule) {
  using S = Storage<kSize>;
  S& shared = *SharedStorage<S>();
  auto &k = shared.own[0], &v = shared.own[1];
  ForEachJob<kSize>(schedule, op.heads / op.group, [&](const Tile& tile, const Destination& rows) {
    const Range queries = tile.Visits(op.variant.window.Mirrored());
    const bool has_rows = threadIdx.x / 32 * 16 < tile.rows;
    if (queries.size() > 0) {
      CopyTile(k, op.k, tile.first_row, tile.rows, rows.head);
      CopyTile(v, op.v, tile.first_row, tile.rows, rows.head);
    }
    Fragment<S::kColumns / 8> d_k = {}, d_v = {};

    for (int head = rows.head * op.group; head < (rows.head + 1) * op.group; ++head) {
      const GradientsByKey<S::kStep, kIsPlain> gradients(op, head, tile.index);
      const auto load = [&](int stage, int first) {
        const int row = tile.first_other + first, count = queries.end - first;
        CopyTile(shared.visited[stage][0], op.q, row, count, head);
        CopyTile(shared.visited[stage][1], op.d_out, row, count, head);
        shared.states[stage].template CopyAsync<kMmaThreads>(op, head, row, count, threadIdx.x);
      };
      ForEachStep<S::kStep>(queries, load, [&](int stage, int first) {
        if (!has_rows) return;
        const auto& [q, d_out] = shared.visited[stage];
        Fragment<S::kStep / 8> scores, d_scores;
        MultiplyWithMma<T>(scores, k, q);
        MultiplyWithMma<T>(d_scores, v, d_out);
        Factors<S::kStep / 8> weights, factors;
        const auto accumulate = [&](auto& weights, auto& factors, int) {
          AccumulateWithMma<T>(d_v, weights, shared.visited[stage][1], rows.first_column);
          AccumulateWithMma<T>(d_k, factors, shared.visited[stage][0], rows.first_column);
        };
        static_assert(S::kStep <= 32, "a step is one part");
        gradients.template Step<T>(weights, factors, scores, d_scores, {tile.position, first, queries.end},
                                   shared.states[stage], accumulate);
      });
    }
    StoreRows<T, true>(d_k, {op.variant.scale, op.variant.scale}, k, op.d_k, rows);
    StoreRows<T, true>(d_v, {op.dropout.boost, op.dropout.boost}, v, op.d_v, rows);
  });
}

}  // namespace

void DifferentiateWithMma(const Cuda& cuda, const AttentionBackward& op) {
  DispatchHalf(op.q.buffer, [&]<class T> {
    DispatchAtLeast<32, 64, 128, 256>(op.head_size, [&]<int kSize> {
      const auto launch = [&](auto kernel, const Schedule& schedule, int64_t heads) {
        const int64_t jobs = schedule.capacity * heads * Storage<kSize>::kSlices;
        const int64_t blocks = std::min<int64_t>(jobs, 32 * cuda.multiprocessors);
        Launch(cuda, kernel, {blocks, kMmaThreads, sizeof(Storage<kSize>)}, op, schedule);
      };
      constexpr bool kPlain = kSize <= kLargestPlainMmaHead;
      launch(IsPlain(op) ? MmaGradientsByQuery<T, kSize, kPlain> : MmaGradientsByQuery<T, kSize, false>,
             Schedule(op.schedule), op.heads);
      launch(IsPlain(op) ? MmaGradientsByKey<T, kSize, kPlain> : MmaGradientsByKey<T, kSize, false>,
             Schedule(op.key_schedule), op.heads / op.group);
    });
  });
}

}  // namespace jax_ops
