// Attention's gradients on tensor cores. The two passes are one kernel, with the sides exchanged:
//
//              own, in registers   visited, in shared memory   sums
//   by query   Q, d_out            K, V                        d_q += dS K
//   by key     K, V                Q, d_out                    d_k += dS^T Q,  d_v += P^T d_out
//
// A warp owns 16 rows. Scores come out as [own, visited], which is how the sums take them as an operand.
#include "attention/backward_tile.cuh"
#include "common/mma.cuh"

namespace jax_ops {
namespace {

constexpr int kRows = 64, kThreads = 128;

template <int kSize>
struct Stage {
  alignas(128) uint16_t tiles[2][kRows * kSize];
  QueryState states[kRows];
};

// Rows from `count` on become zeros, so that what lies after a sequence never enters a product.
template <class T, int kSize>
__device__ void CopyTile(uint16_t* tile, const Heads& from, int64_t row, int count, int head) {
  constexpr int kChunks = kSize / 8, kRowsAtOnce = kThreads / kChunks;
  const int chunk = threadIdx.x % kChunks, first = threadIdx.x / kChunks;
  const T* source = from.at<T>(row, head) + chunk * 8;
#pragma unroll
  for (int i = 0; i < kRows / kRowsAtOnce; ++i) {
    const int at = first + i * kRowsAtOnce;
    CopyAsync(SharedAddress(tile) + Swizzled<kSize>(at, chunk),
              source + (at < count ? at : 0) * from.row_stride(), at < count);
  }
}

// Writes a warp's 16 rows, by way of their place in `tile` so that the stores are 16 bytes wide.
template <class T, int kSize>
__device__ void StoreRows(const float (&sums)[kSize / 8][4], float scale, uint16_t* tile, const Heads& to,
                          int64_t row, int count, int head) {
  constexpr int kChunks = kSize / 8;
  const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * 16;
  char* bytes = reinterpret_cast<char*>(tile);
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      *reinterpret_cast<uint32_t*>(bytes + Swizzled<kSize>(first + half * 8 + lane / 4, chunk) +
                                   lane % 4 * 4) =
          PackPair<T>(sums[chunk][2 * half] * scale, sums[chunk][2 * half + 1] * scale);
    }
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kChunks / 2; ++i) {
    const int at = first + (i * 32 + lane) / kChunks, chunk = lane % kChunks;
    if (at >= count) break;
    reinterpret_cast<uint4*>(to.at<T>(row + at, head))[chunk] =
        *reinterpret_cast<const uint4*>(bytes + Swizzled<kSize>(at, chunk));
  }
}

// products[16, kSpan] = own[16, kSize] * tile[first : first + kSpan]^T
template <class T, int kSize, int kSpan>
__device__ void Multiply(float (&products)[kSpan / 8][4], const uint32_t (&own)[kSize / 16][4], uint32_t tile,
                         int first) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int k = 0; k < kSize / 16; ++k) {
#pragma unroll
    for (int n = 0; n < kSpan / 16; ++n) {
      uint32_t b[4];
      LoadMatrices(b, tile + (first + n * 16) * kSize * 2 +
                          Swizzled<kSize>(lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
      Mma<T>(products[2 * n], own[k], b[0], b[1]);
      Mma<T>(products[2 * n + 1], own[k], b[2], b[3]);
    }
  }
}

// sums[16, kSize] += factors[16, kSpan] * tile[first : first + kSpan]
template <class T, int kSize, int kSpan>
__device__ void Accumulate(float (&sums)[kSize / 8][4], const float (&factors)[kSpan / 8][4], uint32_t tile,
                           int first) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int k = 0; k < kSpan / 16; ++k) {
    uint32_t a[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      a[i] = PackPair<T>(factors[2 * k + i / 2][i % 2 * 2], factors[2 * k + i / 2][i % 2 * 2 + 1]);
    }
#pragma unroll
    for (int n = 0; n < kSize / 16; ++n) {
      uint32_t b[4];
      LoadMatricesTransposed(
          b, tile + (first + k * 16) * kSize * 2 + Swizzled<kSize>(lane % 16, 2 * n + lane / 16));
      Mma<T>(sums[2 * n], a, b[0], b[1]);
      Mma<T>(sums[2 * n + 1], a, b[2], b[3]);
    }
  }
}

// The four lanes that hold a row of an accumulator share the work.
template <class T, int kSize>
__device__ QueryState MakeState(const AttentionBackward& op, int head, int64_t row) {
  float delta = 0;
#pragma unroll
  for (int part = 0; part < kSize / 32; ++part) {
    const int column = part * 32 + threadIdx.x % 4 * 8;
    const auto out = LoadPack<8>(op.out.at<T>(row, head) + column);
    const auto d_out = LoadPack<8>(op.d_out.at<T>(row, head) + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) delta += out[i] * d_out[i];
  }
  return op.State<T>(head, row, Sum<4>(delta));
}

template <class T, int kSize, bool kByKey>
__global__ void __launch_bounds__(kThreads, kSize == 128            ? 2
                                            : kByKey && kSize == 64 ? 3
                                                                    : 4)
    Gradients(const __grid_constant__ AttentionBackward op) {
  constexpr int kSpan = kSize == 128 ? 16 : 32;  // visited rows at a time, as the registers allow
  extern __shared__ __align__(128) char shared[];
  auto* stages = reinterpret_cast<Stage<kSize>*>(shared);
  const BackwardTile<kRows, kByKey> tile(op, blockIdx.x);
  if (tile.count == 0) return;
  const int lane = threadIdx.x % 32, warp_first = threadIdx.x / 32 * 16;
  const auto own_row = [=](int half) { return warp_first + half * 8 + lane / 4; };

  const auto prefetch = [&](int step) {
    if (step < tile.steps) {
      const auto visit = tile.visit(op, step);
      Stage<kSize>& stage = stages[step % 2];
      CopyTile<T, kSize>(stage.tiles[0], kByKey ? op.q : op.k, visit.row, visit.count, visit.head);
      CopyTile<T, kSize>(stage.tiles[1], kByKey ? op.d_out : op.v, visit.row, visit.count, visit.head);
      if (const int i = threadIdx.x; kByKey && i < kRows) {
        CopyAsync(SharedAddress(stage.states + i),
                  op.states + op.index(visit.head, visit.row + min(i, visit.count - 1)));
      }
    }
    CommitCopies();
  };
  // The own rows pass through the stage that the first step leaves free.
  CopyTile<T, kSize>(stages[1].tiles[0], kByKey ? op.k : op.q, tile.row, tile.count, tile.head);
  CopyTile<T, kSize>(stages[1].tiles[1], kByKey ? op.v : op.d_out, tile.row, tile.count, tile.head);
  prefetch(0);

  QueryState own_states[2];
  if constexpr (!kByKey) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      own_states[half] = MakeState<T, kSize>(op, tile.head, tile.row + min(own_row(half), tile.count - 1));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (lane % 4 == 0 && own_row(half) < tile.count) {
        op.states[op.index(tile.head, tile.row + own_row(half))] = own_states[half];
      }
    }
  }

  AwaitCopies();
  __syncthreads();
  uint32_t own[2][kSize / 16][4];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
#pragma unroll
    for (int k = 0; k < kSize / 16; ++k) {
      LoadMatrices(own[i][k], SharedAddress(stages[1].tiles[i]) +
                                  Swizzled<kSize>(warp_first + lane % 16, 2 * k + lane / 16));
    }
  }
  __syncthreads();

  float d_own[kSize / 8][4] = {}, d_values[kSize / 8][4] = {};
  SlopeTerm slope_terms[2];
  for (int step = 0; step < tile.steps; ++step) {
    prefetch(step + 1);
    const auto visit = tile.visit(op, step);
    const Stage<kSize>& stage = stages[step % 2];
    const int least_behind = kByKey ? tile.behind(visit, kRows - 1, 0) : tile.behind(visit, 0, kRows - 1);
    const bool plain = !op.has_slopes() && !op.dropout && (!op.causal || least_behind >= 0);

#pragma unroll 1
    for (int first = 0; first < visit.count && warp_first < tile.count; first += kSpan) {
      float scores[kSpan / 8][4] = {}, weights[kSpan / 8][4] = {};
      Multiply<T, kSize, kSpan>(scores, own[0], SharedAddress(stage.tiles[0]), first);
      Multiply<T, kSize, kSpan>(weights, own[1], SharedAddress(stage.tiles[1]), first);

      // Turns the products q . k into dS, and the products d_out . v into the weights.
      const auto for_each_score = [&](auto body) {
#pragma unroll
        for (int i = 0; i < kSpan / 2; ++i) {
          const int half = i % 4 / 2, visited = first + i / 4 * 8 + lane % 4 * 2 + i % 2;
          body(kByKey ? stage.states[visited] : own_states[half], half, visited, scores[i / 4][i % 4],
               weights[i / 4][i % 4]);
        }
      };
      if (plain) {
        for_each_score([&](const QueryState& query, int, int visited, float& score, float& weight) {
          const float unmasked = Exp2(score * op.scale_log2() - query.log_sum_exp);
          const float probability = visited < visit.count ? unmasked : 0;
          score = probability * (weight - query.delta), weight = probability;
        });
      } else {
        for_each_score([&](const QueryState& query, int half, int visited, float& score, float& weight) {
          const int behind = tile.behind(visit, own_row(half), visited);
          const ScoreGradient gradient = op.Differentiate(query, tile.key(visit, own_row(half), visited),
                                                          behind, visited < visit.count, score, weight);
          score = gradient.d_score, weight = gradient.weight;
          if (!kByKey) slope_terms[half].Add(gradient, behind);
        });
      }

      Accumulate<T, kSize, kSpan>(d_own, scores, SharedAddress(stage.tiles[0]), first);
      if (kByKey) Accumulate<T, kSize, kSpan>(d_values, weights, SharedAddress(stage.tiles[1]), first);
    }
    AwaitCopies();
    __syncthreads();
  }

  StoreRows<T, kSize>(d_own, op.scale, stages[0].tiles[0], kByKey ? op.d_k : op.d_q, tile.row, tile.count,
                      tile.head);
  if constexpr (kByKey) {
    StoreRows<T, kSize>(d_values, 1, stages[0].tiles[1], op.d_v, tile.row, tile.count, tile.head);
  } else {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float term = op.has_slopes() ? SumSlopeTerm<4>(slope_terms[half]) : 0;
      if (lane % 4 == 0 && own_row(half) < tile.count) {
        op.slope_terms[op.index(tile.head, tile.row + own_row(half))] = term;
      }
    }
  }
}

}  // namespace

bool RunOnTensorCores(const Cuda& cuda, const AttentionBackward& op) {
  const Heads buffers[] = {op.q, op.k, op.v, op.out, op.d_out, op.d_q, op.d_k, op.d_v};
  if (op.q.buffer.type == Type::kFloat32 ||
      (op.head_size != 32 && op.head_size != 64 && op.head_size != 128) ||
      !std::ranges::all_of(buffers, [](const Heads& heads) { return heads.buffer.aligned(); })) {
    return false;
  }
  DispatchHalf(op.q.buffer, [&]<class T> {
    DispatchAtLeast<32, 64, 128>(op.head_size, [&]<int kSize> {
      constexpr int kBytes = 2 * sizeof(Stage<kSize>);
      Launch(cuda, Gradients<T, kSize, false>, {BackwardTile<kRows, false>::Blocks(op), kThreads, kBytes},
             op);
      Launch(cuda, Gradients<T, kSize, true>, {BackwardTile<kRows, true>::Blocks(op), kThreads, kBytes}, op);
    });
  });
  return true;
}

}  // namespace jax_ops
