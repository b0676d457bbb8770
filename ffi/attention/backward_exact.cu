// Attention's gradients in float32 arithmetic, for any type and head size. A warp owns 8 rows of the tile.
// While it forms scores a lane stands for a visited row, and while it sums gradients, for a column.
//
// Heads are read in slabs of 64 columns. A block writes one slab, so wider heads repeat the scores.
#include "attention/backward_tile.cuh"
#include "common/pack.cuh"

namespace jax_ops {
namespace {

constexpr int kRows = 32, kSlab = 64, kWarpRows = 8, kThreads = kRows / kWarpRows * 32;

using Slab = float[kRows][kSlab + 4];  // padded so that 16-byte reads down a column meet no bank twice

template <class T>
__device__ void LoadSlab(Slab& slab, const Heads& from, int64_t row, int count, int head, int first_column) {
  const int column = threadIdx.x % kSlab;
  const T* source = from.at<T>(row, head) + first_column + column;
#pragma unroll 4
  for (int i = threadIdx.x / kSlab; i < kRows; i += kThreads / kSlab) {
    const bool real = i < count && first_column + column < from.head_size;
    slab[i][column] = real ? float(source[i * from.row_stride()]) : 0;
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

template <class T, bool kByKey>
__global__ void __launch_bounds__(kThreads) ExactGradients(const __grid_constant__ AttentionBackward op) {
  __shared__ alignas(16) Slab own[2], visited[2];
  __shared__ QueryState own_states[kRows];
  const int slabs = CeilDiv(op.head_size, kSlab), own_slab = blockIdx.x % slabs;
  const BackwardTile<kRows, kByKey> tile(op, blockIdx.x / slabs);
  if (tile.count == 0) return;
  const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * kWarpRows;

  if constexpr (!kByKey) {
#pragma unroll 1
    for (int i = first; i < first + kWarpRows; ++i) {
      const int64_t row = tile.row + min(i, tile.count - 1);
      const T *out = op.out.at<T>(row, tile.head), *d_out = op.d_out.at<T>(row, tile.head);
      float delta = 0;
      for (int column = lane; column < op.head_size; column += 32) delta += out[column] * d_out[column];
      const QueryState state = op.State<T>(tile.head, row, Sum<32>(delta));
      if (lane == 0) own_states[i] = state;
      if (lane == 0 && i < tile.count && own_slab == 0) op.states[op.index(tile.head, row)] = state;
    }
  }

  float d_own[kWarpRows][2] = {}, d_values[kWarpRows][2] = {};
  SlopeTerm slope_terms[kWarpRows];
  for (int step = 0; step < tile.steps; ++step) {
    const auto visit = tile.visit(op, step);
    float scores[kWarpRows] = {}, weights[kWarpRows] = {};
    for (int turn = 1; turn <= slabs; ++turn) {  // ends on the block's own slab, which AddRows needs
      const int column = (own_slab + turn) % slabs * kSlab;
      __syncthreads();
      if (step == 0 || slabs > 1) {
        LoadSlab<T>(own[0], kByKey ? op.k : op.q, tile.row, tile.count, tile.head, column);
        LoadSlab<T>(own[1], kByKey ? op.v : op.d_out, tile.row, tile.count, tile.head, column);
      }
      LoadSlab<T>(visited[0], kByKey ? op.q : op.k, visit.row, visit.count, visit.head, column);
      LoadSlab<T>(visited[1], kByKey ? op.d_out : op.v, visit.row, visit.count, visit.head, column);
      __syncthreads();
      AddProducts(scores, own[0] + first, visited[0][lane]);
      AddProducts(weights, own[1] + first, visited[1][lane]);
    }

    const bool exists = lane < visit.count;
    const QueryState state =
        kByKey && exists ? op.states[op.index(visit.head, visit.row + lane)] : QueryState{};
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i) {
      const int behind = tile.behind(visit, first + i, lane);
      const ScoreGradient gradient =
          op.Differentiate(kByKey ? state : own_states[first + i], tile.key(visit, first + i, lane), behind,
                           exists, scores[i], weights[i]);
      scores[i] = gradient.d_score, weights[i] = gradient.weight;
      if (!kByKey) slope_terms[i].Add(gradient, behind);
    }
    AddRows(d_own, scores, visited[0]);
    if (kByKey) AddRows(d_values, weights, visited[1]);
  }

#pragma unroll
  for (int i = 0; i < kWarpRows; ++i) {
    if (first + i >= tile.count) break;
    const int64_t row = tile.row + first + i;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int column = own_slab * kSlab + 2 * lane + j;
      if (column >= op.head_size) break;
      (kByKey ? op.d_k : op.d_q).template at<T>(row, tile.head)[column] = T(d_own[i][j] * op.scale);
      if (kByKey) op.d_v.at<T>(row, tile.head)[column] = T(d_values[i][j]);
    }
    if constexpr (!kByKey) {
      const float term = op.has_slopes() ? SumSlopeTerm<32>(slope_terms[i]) : 0;
      if (lane == 0 && own_slab == 0) op.slope_terms[op.index(tile.head, row)] = term;
    }
  }
}

}  // namespace

void DifferentiateExactly(const Cuda& cuda, const AttentionBackward& op) {
  const int slabs = CeilDiv(op.head_size, kSlab);
  DispatchFloat(op.q.buffer, [&]<class T> {
    Launch(cuda, ExactGradients<T, false>, {BackwardTile<kRows, false>::Blocks(op) * slabs, kThreads}, op);
    Launch(cuda, ExactGradients<T, true>, {BackwardTile<kRows, true>::Blocks(op) * slabs, kThreads}, op);
  });
}

}  // namespace jax_ops
