// Attention in plain float32 arithmetic, for any type and head size.
//
// A block computes 64 queries by 64 columns of one head; wider heads repeat the scores for each 64 columns.
// A thread holds 4 neighbouring rows by 4 columns, 16 apart, of the scores and of the result.
#include "attention/kernels.h"
#include "common/launch.cuh"
#include "common/reduce.cuh"

namespace jax_ops {
namespace {

constexpr int kThreads = 256;
using SharedTile = float[kTileRows][kTileRows + 1];

// Everything past `rows` and the head's end becomes zero.
template <class T>
__device__ void LoadTile(SharedTile& tile, const Heads& from, int64_t first_row, int rows, int head,
                         int first_column) {
  for (int i = threadIdx.x; i < kTileRows * kTileRows; i += kThreads) {
    const int row = i / kTileRows, column = first_column + i % kTileRows;
    tile[row][i % kTileRows] =
        row < rows && column < from.head_size ? float{from.at<T>(first_row + row, head)[column]} : 0.f;
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    ExactAttention(const __grid_constant__ Attention op, Schedule schedule, int slices) {
  __shared__ SharedTile left, right;
  const int row0 = threadIdx.x / 16 * 4, column0 = threadIdx.x % 16;

  for (int64_t job = blockIdx.x; job < int64_t{*schedule.count} * op.heads * slices; job += gridDim.x) {
    const Tile tile = schedule.tiles[job / slices / op.heads];
    const int head = job / slices % op.heads, first_column = job % slices * kTileRows;
    const auto [first_key, keys] = tile.Visits(op.variant.window);
    const Scoring scoring = op.variant.scoring(head);
    // The softmax starts from the sink, which one of a row's threads counts.
    const float sink = tile.is_padding ? -INFINITY : op.variant.sink(head);
    const float share = column0 == 0 && sink != -INFINITY;
    float out[4][4] = {}, total[4] = {share, share, share, share}, top[4] = {sink, sink, sink, sink};

    for (int key0 = first_key; key0 < keys; key0 += kTileRows) {
      float scores[4][4] = {};
      for (int depth = 0; depth < op.head_size; depth += kTileRows) {
        __syncthreads();
        LoadTile<T>(left, op.q, tile.first_row, tile.rows, head, depth);
        LoadTile<T>(right, op.k, tile.first_other + key0, keys - key0, head / op.group, depth);
        __syncthreads();
        for (int d = 0; d < min(kTileRows, op.head_size - depth); ++d) {
#pragma unroll
          for (int i = 0; i < 16; ++i)
            scores[i / 4][i % 4] += left[row0 + i / 4][d] * right[column0 + i % 4 * 16][d];
        }
      }
      __syncthreads();

#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int position = tile.position + row0 + i;
        float new_top = top[i];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int key = key0 + column0 + 16 * j;
          const bool visible = key < keys && op.variant.window.Contains(key - position);
          scores[i][j] = visible ? scoring(scores[i][j], key - position).value : -INFINITY;
          new_top = fmaxf(new_top, scores[i][j]);
        }
        new_top = Max<16>(new_top);
        const float shift = new_top == -INFINITY ? 0 : new_top, decay = expf(top[i] - shift);
        const uint32_t seed =
            op.dropout ? op.dropout.RowSeed(head, tile.first_row + min(row0 + i, tile.rows - 1)) : 0;
        top[i] = new_top;
        total[i] *= decay;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float weight = expf(scores[i][j] - shift);
          total[i] += weight;
          out[i][j] *= decay;
          left[row0 + i][column0 + 16 * j] =
              !op.dropout || op.dropout.Keeps(seed, key0 + column0 + 16 * j) ? weight : 0;
        }
      }

      LoadTile<T>(right, op.v, tile.first_other + key0, keys - key0, head / op.group, first_column);
      __syncthreads();
      float step[4][4] = {};  // summed apart, so that rounding errors grow slowly along a long sequence
      for (int key = 0; key < min(kTileRows, keys - key0); ++key) {
#pragma unroll
        for (int i = 0; i < 16; ++i)
          step[i / 4][i % 4] += left[row0 + i / 4][key] * right[key][column0 + i % 4 * 16];
      }
#pragma unroll
      for (int i = 0; i < 16; ++i) out[i / 4][i % 4] += step[i / 4][i % 4];
    }

#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float sum = Sum<16>(total[i]), factor = sum == 0 ? 0 : op.dropout.boost / sum;
      const int64_t row = tile.first_row + row0 + i;
      if (row0 + i >= tile.rows) continue;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int column = first_column + column0 + 16 * j;
        if (column < op.head_size) op.out.at<T>(row, head)[column] = T(out[i][j] * factor);
      }
      if (op.log_sum_exp && first_column + column0 == 0)
        op.log_sum_exp[row * op.heads + head] = top[i] + logf(sum);
    }
  }
}

}  // namespace

void AttendExactly(const Cuda& cuda, const Attention& op) {
  const Schedule schedule(op.schedule);
  const int slices = std::max(1, CeilDiv(op.head_size, kTileRows));
  const int64_t blocks =
      Clamp<int64_t>(int64_t{schedule.capacity} * op.heads * slices, 1, 8 * cuda.multiprocessors);
  DispatchFloat(op.q.buffer,
                [&]<class T> { Launch(cuda, ExactAttention<T>, {blocks, kThreads}, op, schedule, slices); });
}

}  // namespace jax_ops
