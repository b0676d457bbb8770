// Attention's gradients on tensor cores. The two passes are one kernel, with the sides exchanged:
//
//              own        visited    sums
//   by query   Q, d_out   K, V       d_q += dS K,    mean key += P K
//   by key     K, V       Q, d_out   d_k += dS^T Q,  d_v += P^T d_out
//
// delta comes from the rounded `out`, so a row of dS sums to a small remainder instead of zero. Where one key
// has most of the weight that would be the largest error, so the first pass takes remainder * mean key out of
// d_q, and hands the second pass the exact delta.
//
// A warp owns 16 rows. Scores come out as [own, visited], which is how the sums take them as an operand.
//
// `Cores` is mma or wgmma. It works on kSpan visited rows at a time, and may run behind the code that
// follows:
//   Own(tile)                         holds the own rows, from stage kOwnStage
//   Multiply(products, own, rows)     products[16, kSpan] = own[16, kSize] * rows^T
//   Accumulate(sums, factors, rows)   sums[16, kSize] += factors[16, kSpan] * rows
//   Await(results...)                 waits for those
//   Publish()                         before a barrier: lets the cores see what this thread has copied
//   kRowsTogether                     the own rows that take part or rest together
#pragma once

#include "attention/backward_tile.cuh"
#include "attention/online_softmax.cuh"

namespace jax_ops {
namespace half_backward {

inline constexpr int kRows = 64, kThreads = 128;

template <int kSize>
struct Stage {
  alignas(1024) uint16_t tiles[2][kRows * kSize];
  QueryState states[kRows];
};

// Rows from `count` on become zeros, so that what lies after a sequence never enters a product.
template <class T, int kSize>
__device__ void CopyTile(uint16_t* tile, const Heads& from, int64_t row, int count, int head) {
  constexpr int kChunks = kSize / 8, kRowsAtOnce = kThreads / kChunks;
  const int chunk = threadIdx.x % kChunks, first = threadIdx.x / kChunks;
  const uint32_t to = SharedAddress(tile) + Swizzled<kSize>(first, chunk);
  const T* source = from.at<T>(row + first, head) + chunk * 8;
#pragma unroll
  for (int i = 0; i < kRows; i += kRowsAtOnce, source += kRowsAtOnce * from.row_stride()) {
    CopyAsync(to + i * kSize * sizeof(T), source, first + i < count);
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

// Accumulators as the left operand of the next product.
template <class T, int kBlocks>
__device__ void ToFactors(uint32_t (&factors)[kBlocks / 2][4], const float (&values)[kBlocks][4]) {
#pragma unroll
  for (int i = 0; i < 2 * kBlocks; ++i) {
    factors[i / 4][i % 4] = PackPair<T>(values[i / 2][i % 2 * 2], values[i / 2][i % 2 * 2 + 1]);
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

constexpr int ResidentBlocks(int head_size) { return head_size == 32 ? 4 : head_size == 64 ? 3 : 2; }

template <class T, int kSize, class Cores, bool kByKey>
__global__ void __launch_bounds__(kThreads, ResidentBlocks(kSize))
    Gradients(const __grid_constant__ AttentionBackward op) {
  constexpr int kSpan = Cores::kSpan;
  extern __shared__ __align__(1024) char shared[];
  auto* stages = reinterpret_cast<Stage<kSize>*>(shared);
  const BackwardTile<kRows, kByKey> tile(op, blockIdx.x);
  if (tile.count == 0) return;
  const int lane = threadIdx.x % 32;
  const auto own_row = [](int half) { return FragmentRow(2 * half); };
  const bool rests = Cores::kRowsTogether < kRows && threadIdx.x / 32 * Cores::kRowsTogether >= tile.count;
  const auto await_copies = [] {
    AwaitCopies();
    Cores::Publish();
    __syncthreads();
  };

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
  auto& own_tiles = stages[Cores::kOwnStage].tiles;
  CopyTile<T, kSize>(own_tiles[0], kByKey ? op.k : op.q, tile.row, tile.count, tile.head);
  CopyTile<T, kSize>(own_tiles[1], kByKey ? op.v : op.d_out, tile.row, tile.count, tile.head);
  prefetch(0);

  QueryState own_states[2];
  if constexpr (!kByKey) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      own_states[half] = MakeState<T, kSize>(op, tile.head, tile.row + min(own_row(half), tile.count - 1));
    }
  }

  await_copies();
  const typename Cores::Own own[] = {typename Cores::Own(own_tiles[0]), typename Cores::Own(own_tiles[1])};
  __syncthreads();

  float d_own[kSize / 8][4] = {}, weighted[kSize / 8][4] = {};  // d_q and the mean key, or d_k and d_v
  SlopeTerm slope_terms[2];
  for (int step = 0; step < tile.steps; ++step) {
    prefetch(step + 1);
    const auto visit = tile.visit(op, step);
    const Stage<kSize>& stage = stages[step % 2];
    const int least_behind = kByKey ? tile.behind(visit, kRows - 1, 0) : tile.behind(visit, 0, kRows - 1);
    const bool plain = !op.has_slopes() && !op.dropout && (!op.causal || least_behind >= 0);

#pragma unroll 1
    for (int first = 0; first < visit.count && !rests; first += kSpan) {
      const uint16_t* rows[] = {stage.tiles[0] + first * kSize, stage.tiles[1] + first * kSize};
      float scores[kSpan / 8][4], weights[kSpan / 8][4];
      Cores::Multiply(scores, own[0], rows[0]);
      Cores::Multiply(weights, own[1], rows[1]);
      Cores::Await(scores, weights);

      // Turns the products q . k into dS, and the products d_out . v into the weights.
      const auto for_each_score = [&](auto body) {
#pragma unroll
        for (int i = 0; i < kSpan / 2; ++i) {
          const int half = i % 4 / 2, visited = first + FragmentColumn(i / 4, i % 4);
          body(kByKey ? stage.states[visited] : own_states[half], half, visited, scores[i / 4][i % 4],
               weights[i / 4][i % 4]);
        }
      };
      if (plain) {
        for_each_score([&](const QueryState& query, int half, int visited, float& score, float& weight) {
          const float unmasked = Exp2(score * op.scale_log2() - query.log_sum_exp);
          const float probability = visited < visit.count ? unmasked : 0;
          score = probability * (weight - query.delta), weight = probability;
          if (!kByKey) slope_terms[half].remainder += score;
        });
      } else {
        for_each_score([&](const QueryState& query, int half, int visited, float& score, float& weight) {
          const int behind = tile.behind(visit, own_row(half), visited);
          const ScoreGradient gradient = op.Differentiate(query, tile.key(visit, own_row(half), visited),
                                                          behind, visited < visit.count, score, weight);
          score = gradient.d_score, weight = kByKey ? gradient.weight : gradient.probability;
          if (!kByKey) slope_terms[half].Add(gradient, behind);
        });
      }

      uint32_t factors[2][kSpan / 16][4];
      ToFactors<T>(factors[0], scores);
      ToFactors<T>(factors[1], weights);
      Cores::Accumulate(weighted, factors[1], rows[kByKey]);
      Cores::Accumulate(d_own, factors[0], rows[0]);
      Cores::Await(d_own, weighted);
    }
    await_copies();
  }

  if constexpr (kByKey) {
    StoreRows<T, kSize>(weighted, 1, stages[0].tiles[1], op.d_v, tile.row, tile.count, tile.head);
  } else {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float remainder = Sum<4>(slope_terms[half].remainder);
      const float term = op.has_slopes() ? SumSlopeTerm<4>(slope_terms[half]) : 0;
#pragma unroll
      for (int i = 0; i < kSize / 4; ++i) {
        d_own[i / 2][2 * half + i % 2] -= remainder * weighted[i / 2][2 * half + i % 2];
      }
      own_states[half].delta += remainder;
      if (lane % 4 == 0 && own_row(half) < tile.count) {
        const int64_t at = op.index(tile.head, tile.row + own_row(half));
        op.states[at] = own_states[half], op.slope_terms[at] = term;
      }
    }
  }
  StoreRows<T, kSize>(d_own, op.scale, stages[0].tiles[0], kByKey ? op.d_k : op.d_q, tile.row, tile.count,
                      tile.head);
}

template <class T, int kSize, class Cores>
void Differentiate(const Cuda& cuda, const AttentionBackward& op) {
  constexpr int kBytes = (Cores::kOwnStage + 1) * sizeof(Stage<kSize>);
  Launch(cuda, Gradients<T, kSize, Cores, false>, {BackwardTile<kRows, false>::Blocks(op), kThreads, kBytes},
         op);
  Launch(cuda, Gradients<T, kSize, Cores, true>, {BackwardTile<kRows, true>::Blocks(op), kThreads, kBytes},
         op);
}

}  // namespace half_backward
}  // namespace jax_ops
