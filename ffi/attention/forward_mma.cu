// Attention on sm_80's tensor cores. A block of four warps takes a tile of one head; a warp takes 16 queries.
// Values load while the scores are computed, and the next keys while the values are summed.
#include "attention/online_softmax.cuh"

namespace jax_ops {
namespace {

constexpr int kThreads = 128;

// Rows from `rows` on become zero: they belong to another sequence, or to none.
template <class T, int kHeadSize>
__device__ void LoadTile(uint32_t tile, const Heads& from, int64_t first_row, int rows, int head) {
  constexpr int kChunks = kHeadSize / 8;
  const T* source = from.at<T>(first_row, head) + threadIdx.x % kChunks * 8;
#pragma unroll
  for (int step = 0; step < kTileRows; step += kThreads / kChunks) {
    const int row = step + threadIdx.x / kChunks;
    CopyAsync(tile + Swizzled<kHeadSize>(row, threadIdx.x % kChunks),
              source + (row < rows ? row : 0) * from.row_stride(), row < rows);
  }
  CommitCopies();
}

template <class T, int kHeadSize>
__global__ void __launch_bounds__(kThreads)
    MmaAttention(Attention op, Schedule schedule, Weights<T> slopes, bool plain) {
  constexpr int kTileBytes = kTileRows * kHeadSize * sizeof(T);
  __shared__ alignas(128) char shared[3][kTileBytes];
  const uint32_t q_tile = SharedAddress(shared), k_tile = q_tile + kTileBytes, v_tile = k_tile + kTileBytes;
  const int lane = threadIdx.x % 32;
  ClearSpareRows<T, uint4>(op, GlobalThread(), int64_t{gridDim.x} * kThreads);

  for (int64_t job = blockIdx.x; job < int64_t{*schedule.count} * op.heads; job += gridDim.x) {
    const Tile tile = schedule.tiles[job / op.heads];
    const int head = job % op.heads, kv_head = head / op.group, keys = tile.VisibleKeys(op.causal);
    const bool has_queries = threadIdx.x / 32 * 16 < tile.queries;
    OnlineSoftmax<T, kHeadSize> softmax;
    uint32_t q[kHeadSize / 16][4];

    __syncthreads();  // the last job is done with all three tiles
    if (keys > 0) {
      LoadTile<T, kHeadSize>(q_tile, op.q, tile.first_query, tile.queries, head);
      LoadTile<T, kHeadSize>(k_tile, op.k, tile.first_key, keys, kv_head);
    }
    for (int key0 = 0; key0 < keys; key0 += kTileRows) {
      if (key0 > 0) __syncthreads();
      LoadTile<T, kHeadSize>(v_tile, op.v, tile.first_key + key0, keys - key0, kv_head);
      AwaitCopies<1>();
      __syncthreads();

      Probabilities probabilities;
      if (has_queries) {
        if (key0 == 0) LoadQueries<kHeadSize>(q, q_tile);
        Scores scores = {};
#pragma unroll
        for (int k = 0; k < kHeadSize / 16; ++k) {
#pragma unroll
          for (int n = 0; n < kTileRows / 16; ++n) {
            uint32_t b[4];
            LoadMatrices(
                b, k_tile + Swizzled<kHeadSize>(16 * n + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
            Mma<T>(scores[2 * n], q[k], b[0], b[1]);
            Mma<T>(scores[2 * n + 1], q[k], b[2], b[3]);
          }
        }
        if (!plain) {
          const float slope = slopes ? slopes[head] : 0;
#pragma unroll
          for (int i = 0; i < kTileRows / 2; ++i) {
            const int distance = tile.position + FragmentRow(i % 4) - key0 - FragmentColumn(i / 4, i);
            scores[i / 4][i % 4] = scores[i / 4][i % 4] * op.scale - slope * abs(distance);
          }
        }
        Mask(scores, key0, keys, tile.position, op.causal);
        const float scale = plain ? op.scale * kLog2E : kLog2E;
        softmax.Raise(scores, scale);
        softmax.Count(softmax.Exponentiate(scores, scores, scale));
        if (op.dropout) {
#pragma unroll
          for (int i = 0; i < kTileRows / 2; ++i) {
            const uint32_t seed = op.dropout.RowSeed(head, tile.first_query + FragmentRow(i % 4));
            if (!op.dropout.Keeps(seed, key0 + FragmentColumn(i / 4, i))) scores[i / 4][i % 4] = 0;
          }
        }
        Round<T>(probabilities, scores);
      }

      AwaitCopies();
      __syncthreads();
      if (const int next = key0 + kTileRows; next < keys) {
        LoadTile<T, kHeadSize>(k_tile, op.k, tile.first_key + next, keys - next, kv_head);
      }
      if (!has_queries) continue;
#pragma unroll
      for (int k = 0; k < kTileRows / 16; ++k) {
#pragma unroll
        for (int n = 0; n < kHeadSize / 16; ++n) {
          uint32_t b[4];
          LoadMatricesTransposed(b, v_tile + Swizzled<kHeadSize>(16 * k + lane % 16, 2 * n + lane / 16));
          Mma<T>(softmax.out[2 * n], probabilities[k], b[0], b[1]);
          Mma<T>(softmax.out[2 * n + 1], probabilities[k], b[2], b[3]);
        }
      }
    }
    if (has_queries) softmax.Write(op, tile.first_query, tile.queries, head, shared[0]);
  }
}

}  // namespace

void AttendWithMma(const Cuda& cuda, const Attention& op) {
  const Schedule schedule(op.schedule);
  const int64_t blocks = Clamp<int64_t>(int64_t{schedule.capacity} * op.heads, 1, 16 * cuda.multiprocessors);
  DispatchHalf(op.q.buffer, [&]<class T> {
    DispatchAtLeast<32, 64, 128>(op.head_size, [&]<int kHeadSize> {
      Launch(cuda, MmaAttention<T, kHeadSize>, {blocks, kThreads}, op, schedule, Weights<T>(op.slopes),
             HasPlainScores(op));
    });
  });
}

}  // namespace jax_ops
