// Attention's gradients in float32 arithmetic, for any type and head size. A block owns half a tile, and a
// warp 8 rows. While it forms scores a lane stands for a visited row, and while it sums gradients, for a
// column.
//
// Heads are read in slabs of 64 columns. A block writes one slab, so wider heads repeat the scores.
#include "attention/kernels.h"
#include "common/launch.cuh"
#include "common/pack.cuh"
#include "common/reduce.cuh"

namespace jax_ops {
namespace {

constexpr int kRows = 32, kSlab = 64, kWarpRows = 8, kThreads = kRows / kWarpRows * 32;
constexpr int kParts = kTileRows / kRows;

using Slab = float[kRows][kSlab + 4];  // padded so that 16-byte reads down a column meet no bank twice

template <class T>
__device__ void LoadSlab(Slab& slab, const Heads& from, int64_t row, int count, int head, int first_column) {
  const int column = threadIdx.x % kSlab;
  const T* source = from.at<T>(row, head) + first_column + column;
#pragma unroll 4
  for (int i = threadIdx.x / kSlab; i < kRows; i += kThreads / kSlab) {
    const bool real = i < count && first_column + column < from.head_size;
    slab[i][column] = real ? float(source[i * from.row_stride]) : 0;
  }
}

// products[i] += own[i] . visited
__device__ void AddProducts(float (&products)[kWarpRows], const float (*own)[kSlab + 4],
                            const float* visited) {
#pragma unroll 2
  for (int column = 0; column < kSlab; column += 4) {
    const auto b = LoadPack<4>(visited + column);
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i) {
      const auto a = LoadPack<4>(own[i] + column);
      products[i] += a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
    }
  }
}

// sums[i] += the visited rows, each times what its lane holds in factors[i]
__device__ void AddRows(float (&sums)[kWarpRows][2], const float (&factors)[kWarpRows], const Slab& visited) {
  __shared__ alignas(16) float exchange[kThreads][kWarpRows];
  const int lane = threadIdx.x % 32;
  __syncwarp();
  Store(exchange[threadIdx.x], factors);
  __syncwarp();
#pragma unroll 2
  for (int j = 0; j < kRows; ++j) {
    const auto of_row = LoadPack<kWarpRows>(exchange[threadIdx.x - lane + j]);
    const auto values = LoadPack<2>(visited[j] + 2 * lane);
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i)
      sums[i][0] += of_row[i] * values[0], sums[i][1] += of_row[i] * values[1];
  }
}

// Adds dS to the relative bias's gradient. The lanes' keys follow each other, as do the queries, so a lane
// first gathers one diagonal; seven more start before the first lane.
__device__ void AddToBias(const AttentionBackward& op, const Scoring& scoring, int head, int first_ahead,
                          const float (&d_scores)[kWarpRows]) {
  const int lane = threadIdx.x % 32;
  float sum = 0, early_sum = 0;
#pragma unroll
  for (int i = 0; i < kWarpRows; ++i)
    (lane + i < 32 ? sum : early_sum) += __shfl_sync(~0u, d_scores[i], (lane + i) % 32);
  if (scoring.Clipped(first_ahead - kWarpRows) == scoring.Clipped(first_ahead + 31)) {
    sum = Sum<32>(sum + early_sum);
    if (lane == 0) op.d_tables.bias(head, scoring.Clipped(first_ahead)).Add(sum);
  } else {
    op.d_tables.bias(head, scoring.Clipped(first_ahead + lane)).Add(sum);
    op.d_tables.bias(head, scoring.Clipped(first_ahead + lane - 32)).Add(early_sum);
  }
}

// Up to kRows rows of `tile`, and one slab of their sums.
template <class T, bool kByKey>
__device__ void DifferentiateRows(const AttentionBackward& op, const Tile& tile, int own_head, int own_slab) {
  __shared__ alignas(16) Slab own[2], visited[2];
  __shared__ QueryState own_states[kRows];
  const int slabs = CeilDiv(op.head_size, kSlab), lane = threadIdx.x % 32,
            first = threadIdx.x / 32 * kWarpRows;
  const Range visits = tile.Visits(kByKey ? op.variant.window.Mirrored() : op.variant.window);
  const bool records = !kByKey && own_slab == 0 && !tile.is_padding;

  __syncthreads();
  if (!kByKey && !tile.is_padding) {
#pragma unroll 1
    for (int i = first; i < min(first + kWarpRows, tile.rows); ++i) {
      const int row = tile.first_row + i;
      const T *out = op.out.at<T>(row, own_head), *d_out = op.d_out.at<T>(row, own_head);
      float product = 0;
      for (int column = lane; column < op.head_size; column += 32) product += out[column] * d_out[column];
      const QueryState state = op.State(own_head, row, Sum<32>(product));
      if (lane == 0) own_states[i] = state;
    }
    __syncwarp();
  }

  float d_own[kWarpRows][2] = {}, d_values[kWarpRows][2] = {}, d_score_sums[kWarpRows] = {};
  SlopeTerm slope_terms[kWarpRows];
  const int steps_to_a_head = CeilDiv(visits.size(), kRows);
  for (int step = 0; step < steps_to_a_head * (kByKey ? op.group : 1); ++step) {
    const int head = kByKey ? own_head * op.group + step / steps_to_a_head : own_head / op.group;
    const int position = visits.begin + step % steps_to_a_head * kRows;
    const int row = tile.first_other + position, count = visits.end - position;
    float scores[kWarpRows] = {}, weights[kWarpRows] = {};
    for (int turn = 1; turn <= slabs; ++turn) {  // ends on the block's own slab, which AddRows needs
      const int column = (own_slab + turn) % slabs * kSlab;
      __syncthreads();
      if (step == 0 || slabs > 1) {
        LoadSlab<T>(own[0], kByKey ? op.k : op.q, tile.first_row, tile.rows, own_head, column);
        LoadSlab<T>(own[1], kByKey ? op.v : op.d_out, tile.first_row, tile.rows, own_head, column);
      }
      LoadSlab<T>(visited[0], kByKey ? op.q : op.k, row, count, head, column);
      LoadSlab<T>(visited[1], kByKey ? op.d_out : op.v, row, count, head, column);
      __syncthreads();
      AddProducts(scores, own[0] + first, visited[0][lane]);
      AddProducts(weights, own[1] + first, visited[1][lane]);
    }

    const Scoring scoring = op.variant.scoring(kByKey ? head : own_head);
    const QueryState state = kByKey && lane < count ? op.SavedState(head, row + lane) : QueryState{};
    const int corner = position - tile.position - first;
    float d_scores[kWarpRows];
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i) {
      const int ahead = kByKey ? i - corner - lane : corner + lane - i;
      const int key = kByKey ? tile.index + first + i : position + lane;
      const ScoreGradient gradient =
          op.Differentiate(scoring, kByKey ? state : own_states[first + i], key, ahead,
                           lane < count && first + i < tile.rows, scores[i], weights[i]);
      scores[i] = gradient.d_scaled_product, weights[i] = gradient.weight, d_scores[i] = gradient.d_score;
      d_score_sums[i] += gradient.d_score;
      slope_terms[i].Add(gradient.probability, gradient.d_score, ahead);
    }
    if (records && scoring.relative_bias) AddToBias(op, scoring, own_head, corner, d_scores);
    AddRows(d_own, scores, visited[0]);
    if (kByKey) AddRows(d_values, weights, visited[1]);
  }

  float d_slope = 0, d_sink = 0;
#pragma unroll
  for (int i = 0; i < kWarpRows; ++i) {
    if (first + i >= tile.rows) break;
    const int row = tile.first_row + first + i;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int column = own_slab * kSlab + 2 * lane + j;
      if (column >= op.head_size) break;
      (kByKey ? op.d_k : op.d_q).template at<T>(row, own_head)[column] = T(d_own[i][j] * op.variant.scale);
      if (kByKey) op.d_v.at<T>(row, own_head)[column] = T(d_values[i][j]);
    }
    if (!records) continue;
    QueryState state = own_states[first + i];
    const float remainder = state.Remainder(Sum<32>(d_score_sums[i]));
    state.delta += remainder;
    d_slope += slope_terms[i].value(remainder);
    d_sink += state.d_sink();
    if (lane == 0) op.SaveState(own_head, row, state);
  }
  if (!records) return;
  d_slope = Sum<32>(d_slope);
  if (lane == 0 && op.variant.slopes) op.d_tables.slope(own_head).Add(d_slope);
  if (lane == 0 && op.variant.sinks) op.d_tables.sink(own_head).Add(d_sink);
}

template <class T, bool kByKey>
__global__ void __launch_bounds__(kThreads)
    ExactGradients(const __grid_constant__ AttentionBackward op, Schedule schedule, int heads, int slabs) {
  for (int64_t job = blockIdx.x; job < int64_t{*schedule.count} * kParts * heads * slabs; job += gridDim.x) {
    const int64_t part = job / slabs / heads;
    const int skipped = part % kParts * kRows;
    Tile tile = schedule.tiles[part / kParts];
    tile.first_row += skipped, tile.index += skipped, tile.position += skipped;
    tile.rows = min(tile.rows - skipped, kRows);
    if (tile.rows > 0) DifferentiateRows<T, kByKey>(op, tile, job / slabs % heads, job % slabs);
  }
}

}  // namespace

void DifferentiateExactly(const Cuda& cuda, const AttentionBackward& op) {
  const int slabs = CeilDiv(op.head_size, kSlab);
  const auto launch = [&](auto kernel, const Schedule& schedule, int heads) {
    const int64_t jobs = int64_t{schedule.capacity} * kParts * heads * slabs;
    Launch(cuda, kernel, {std::min<int64_t>(jobs, 64 * cuda.multiprocessors), kThreads}, op, schedule, heads,
           slabs);
  };
  DispatchFloat(op.q.buffer, [&]<class T> {
    launch(ExactGradients<T, false>, Schedule(op.schedule), op.heads);
    launch(ExactGradients<T, true>, Schedule(op.key_schedule), op.heads / op.group);
  });
}

}  // namespace jax_ops
