// Attention on sm_80's tensor cores. A block of four warps takes a tile of one head; a warp takes 16 queries.
// Values load while the scores are computed, and the next keys while the values are summed.
#include "attention/online_softmax.cuh"
#include "attention/tiles_mma.cuh"

namespace jax_ops {
namespace {

template <int kSize>
struct Storage {
  static constexpr int kStep = kSize > 128 ? 32 : 64;  // keys; as the registers allow

  SharedTile<kTileRows, kSize> queries;
  SharedTile<kStep, kSize> keys, values;
};

template <class T, int kSize, bool kIsPlain>
__global__ void __launch_bounds__(kMmaThreads, kSize > 64 ? 2 : 4)
    MmaAttention(const __grid_constant__ Attention op, Schedule schedule) {
  constexpr int kStep = Storage<kSize>::kStep;
  Storage<kSize>& shared = *SharedStorage<Storage<kSize>>();

  for (int64_t job = blockIdx.x; job < int64_t{*schedule.count} * op.heads; job += gridDim.x) {
    const Tile tile = schedule.tiles[job / op.heads];
    const Destination rows{tile.first_row, tile.rows, static_cast<int>(job % op.heads)};
    const Range keys = tile.Visits(op.variant.window);
    const bool has_queries = threadIdx.x / 32 * 16 < tile.rows;
    const int kv_head = rows.head / op.group;
    const auto load = [&](auto& to, const Heads& from, int first) {
      if (first < keys.end) CopyTile(to, from, tile.first_other + first, keys.end - first, kv_head);
      CommitCopies();
    };
    OnlineSoftmax<T, kSize, kIsPlain> softmax(op);
    softmax.Begin(rows);

    __syncthreads();  // the last job is done with all three tiles
    if (keys.size() > 0) CopyTile(shared.queries, op.q, tile.first_row, tile.rows, rows.head);
    load(shared.keys, op.k, keys.begin);
    for (int first = keys.begin; first < keys.end; first += kStep) {
      if (first > keys.begin) __syncthreads();
      load(shared.values, op.v, first);
      AwaitCopies<1>();
      __syncthreads();

      Factors<kStep / 8> weights;
      if (has_queries) {
        Fragment<kStep / 8> scores;
        MultiplyWithMma<T>(scores, shared.queries, shared.keys);
        softmax.Step(weights, scores, {tile.position, first, keys.end}, first == keys.begin);
        softmax.Rescale();
      }

      AwaitCopies();
      __syncthreads();
      load(shared.keys, op.k, first + kStep);
      if (has_queries) AccumulateWithMma<T>(softmax.out, weights, shared.values);
    }
    if (has_queries) softmax.template Write<true>(rows, tile.is_padding, shared.queries);
  }
}

}  // namespace

void AttendWithMma(const Cuda& cuda, const Attention& op) {
  const Schedule schedule(op.schedule);
  const int64_t blocks = std::min<int64_t>(int64_t{schedule.capacity} * op.heads, 16 * cuda.multiprocessors);
  DispatchHalf(op.q.buffer, [&]<class T> {
    DispatchAtLeast<32, 64, 128, 256>(op.head_size, [&]<int kSize> {
      constexpr bool kPlain = kSize <= kLargestPlainMmaHead;
      Launch(cuda, IsPlain(op) ? MmaAttention<T, kSize, kPlain> : MmaAttention<T, kSize, false>,
             {blocks, kMmaThreads, sizeof(Storage<kSize>)}, op, schedule);
    });
  });
}

}  // namespace jax_ops
