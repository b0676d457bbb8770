// The fused linear layer on Hopper: persistent blocks, TMA loads and wgmma.
//
// One thread loads. Two warpgroups take the block's tiles in turn, so that one has the tensor cores while the
// other finishes its last tile and starts its next from the bias and the residual.
//
// The blocks of a cluster share their loads by multicast. Without a norm they lie above each other and share
// the weights. With one they lie side by side, share the input, and exchange the statistics of their parts of
// each row.
//
// TMA permutes every 32 rows of the weights as they load, such that a thread's accumulators are runs of 8
// neighbouring columns. Results then go from registers to global memory in 16-byte stores, and shared memory
// is left to the pipeline.
#include "common/hopper.cuh"
#include "common/reduce.cuh"
#include "gemm/activation.cuh"

namespace jax_ops {
namespace {

constexpr int kDepth = 64;  // of k, in one stage
constexpr int kGroup = 32;  // columns that a quad of threads holds, 8 to each
constexpr int kMaxCluster = 4;

template <int kRowCount, int kColumnCount>
struct Shape {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  static constexpr int kSlabs = kRows / 64;    // of 64 rows: one wgmma each
  static constexpr int kOwnRows = 2 * kSlabs;  // that one thread holds
  static constexpr int kStageBytes = (kRows + kColumns) * kDepth * 2;
  static constexpr int kStages = 200 * 1024 / kStageBytes;
};
using Large = Shape<128, 192>;  // 192 divides every width of BERT and MiniLM
using Small = Shape<64, 32>;    // spreads a few rows over all multiprocessors

template <class S>
struct Shared {
  struct alignas(1024) {
    uint16_t input[S::kRows][kDepth], weight[S::kColumns][kDepth];
  } stages[S::kStages];
  Ring<S::kStages> ring;
  // For each consumer warp, and twice, because a neighbour may be a tile ahead: {mean, squares} of two rows.
  struct {
    float4 from[kMaxCluster][S::kSlabs][8];
    Barrier arrived;
  } statistics[8][2];
};

template <class T>
struct Params {
  CUtensorMap input, weight;
  const T *bias, *residual;
  T *out, *pre_activation;
  Weights<T> norm_weight, norm_bias;
  float epsilon;
  Activation activation;
  int rows, columns, steps;
  int stacked, abreast;     // a cluster's blocks along the rows and along the columns; one of the two is 1
  int tiles, tiles_across;  // counted in clusters
};

struct Place {
  int row, column;
};

// Columns run fastest: the input is read once, and the weights stay in L2.
template <class S, class T>
__device__ Place PlaceOf(const Params<T>& p, int tile, int rank) {
  return {(tile / p.tiles_across * p.stacked + rank % p.stacked) * S::kRows,
          (tile % p.tiles_across * p.abreast + rank % p.abreast) * S::kColumns};
}

template <class S, class T>
__device__ void LoadTiles(Shared<S>& shared, const Params<T>& p) {
  const int cluster = p.stacked * p.abreast, rank = blockIdx.x % cluster;
  const int own_rows = rank % p.abreast * (S::kRows / p.abreast),
            own_columns = rank % p.stacked * (S::kColumns / p.stacked);
  typename Ring<S::kStages>::Cursor at;
  for (int tile = blockIdx.x / cluster; tile < p.tiles; tile += gridDim.x / cluster) {
    const Place place = PlaceOf<S>(p, tile, rank);
    for (int step = 0; step < p.steps; ++step, at.Advance()) {
      auto& stage = shared.stages[at.stage];
      Barrier& full = shared.ring.full[at.stage];
      shared.ring.AwaitEmpty(at);
      full.ArriveExpecting(S::kStageBytes);
      LoadBox<2>(stage.input[own_rows], p.input, full, step * kDepth, place.row + own_rows, p.abreast);
      LoadBox<5>(stage.weight[own_columns], p.weight, full, step * kDepth,
                 (place.column + own_columns) / kGroup, p.stacked);
    }
  }
}

// One thread's share of a tile: S::kOwnRows rows, with 8 columns of each group.
template <class S, class T>
struct Fragment {
  static constexpr int kGroups = S::kColumns / kGroup;
  float sums[S::kSlabs][S::kColumns / 8][4];
  Place first;

  __device__ float& at(int row, int group, int i) {
    return sums[row / 2][4 * group + i / 2][row % 2 * 2 + i % 2];
  }
  __device__ int Row(int row) const { return first.row + row / 2 * 64 + row % 2 * 8; }
  __device__ int Column(int group) const { return first.column + group * kGroup; }

  template <class Body>
  __device__ void ForRow(int row, Body body) {
#pragma unroll
    for (int i = 0; i < 8 * kGroups; ++i) body(at(row, i / 8, i % 8));
  }

  // Past the matrix's edge it reads the edge again, which keeps branches from between the loads.
  __device__ void Start(const Params<T>& p, Place tile) {
    first = {tile.row + int(threadIdx.x % kWarpgroup / 32 * 16 + threadIdx.x % 32 / 4),
             tile.column + int(threadIdx.x % 4 * 8)};
    const auto column = [&](int group) { return min(Column(group), p.columns - 8); };
    Pack<T, 8> biases[kGroups] = {};
#pragma unroll
    for (int group = 0; p.bias && group < kGroups; ++group)
      biases[group] = LoadPack<8>(p.bias + column(group));
    if (!p.residual) {
#pragma unroll
      for (int i = 0; i < S::kOwnRows * kGroups * 8; ++i)
        at(i / 8 / kGroups, i / 8 % kGroups, i % 8) = biases[i / 8 % kGroups][i % 8];
      return;
    }
    Pack<T, 8> residuals[kGroups][S::kOwnRows];
#pragma unroll
    for (int row = 0; row < S::kOwnRows; ++row) {
      const T* from = p.residual + int64_t{min(Row(row), p.rows - 1)} * p.columns;
#pragma unroll
      for (int group = 0; group < kGroups; ++group) residuals[group][row] = LoadPack<8>(from + column(group));
    }
#pragma unroll
    for (int i = 0; i < kGroups * S::kOwnRows * 8; ++i) {
      const int group = i / 8 / S::kOwnRows, row = i / 8 % S::kOwnRows;
      at(row, group, i % 8) = residuals[group][row][i % 8] + biases[group][i % 8];
    }
  }

  // Writes finish(row, i, sum) for a group's rows.
  template <class Finish>
  __device__ void WriteGroup(const Params<T>& p, T* out, int group, Finish finish) {
#pragma unroll
    for (int row = 0; row < S::kOwnRows; ++row) {
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = finish(row, i, at(row, group, i));
      StoreIf(Row(row) < p.rows && Column(group) < p.columns,
              out + int64_t{Row(row)} * p.columns + Column(group), values);
    }
  }

  template <class Activate>
  __device__ void Write(const Params<T>& p, T* out, Activate activate) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      WriteGroup(p, out, group, [&](int, int, float sum) { return activate(sum); });
  }

  // Each block centres its part of a row on its own mean; the parts then combine by Chan's formula.
  template <class Statistics>
  __device__ void WriteNormalized(const Params<T>& p, int rank, Statistics& statistics, int parity) {
    const int quad = threadIdx.x % 32 / 4, peer = threadIdx.x % 4;
    float mean[S::kOwnRows], squares[S::kOwnRows];
#pragma unroll
    for (int row = 0; row < S::kOwnRows; ++row) {
      mean[row] = squares[row] = 0;
      ForRow(row, [&](float sum) { mean[row] += sum; });
      mean[row] = Sum<4>(mean[row]) * (1.f / S::kColumns);
      ForRow(row, [&](float& sum) { sum -= mean[row], squares[row] += sum * sum; });
      squares[row] = Sum<4>(squares[row]);
    }
    if (threadIdx.x % 32 == 0) statistics.arrived.ArriveExpecting(p.abreast * sizeof(statistics.from[0]));
#pragma unroll
    for (int slab = 0; slab < S::kSlabs && peer < p.abreast; ++slab) {
      const float4 own{mean[2 * slab], squares[2 * slab], mean[2 * slab + 1], squares[2 * slab + 1]};
      Send(peer, &statistics.from[rank][slab][quad], own, statistics.arrived);
    }
    statistics.arrived.Await(parity);

    float scale[S::kOwnRows], shift[S::kOwnRows];
    const float share = __frcp_rn(p.abreast);
#pragma unroll
    for (int row = 0; row < S::kOwnRows; ++row) {
      const float2 part =
          reinterpret_cast<const float2*>(&statistics.from[peer % p.abreast][row / 2][quad])[row % 2];
      const float whole_mean = Sum<4>(peer < p.abreast ? part.x : 0) * share, apart = part.x - whole_mean;
      const float variance =
          Sum<4>(peer < p.abreast ? part.y * (1.f / S::kColumns) + apart * apart : 0) * share;
      scale[row] = rsqrtf(variance + p.epsilon);
      shift[row] = (mean[row] - whole_mean) * scale[row];
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      float weight[8], bias[8];
      Load(weight, p.norm_weight, Column(group));
      Load(bias, p.norm_bias, Column(group));
      WriteGroup(p, p.out, group, [&](int row, int i, float sum) {
        return fmaf(fmaf(sum, scale[row], shift[row]), weight[i], bias[i]);
      });
    }
  }
};

// Named barriers 1 and 2 pass the tensor cores from one warpgroup to the other.
__device__ void AwaitTurn(int side) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + side), "n"(2 * kWarpgroup) : "memory");
}
__device__ void GiveTurn(int side) {
  asm volatile("bar.arrive %0, %1;" ::"r"(1 + side), "n"(2 * kWarpgroup) : "memory");
}

template <class S, class T, bool kNorm>
__device__ void MultiplyTiles(Shared<S>& shared, const Params<T>& p, int warp) {
  const int cluster = p.stacked * p.abreast, rank = blockIdx.x % cluster, clusters = gridDim.x / cluster,
            side = warp / 4;
  // A stage is written by every block of the cluster, so each of them hears when it is free.
  const auto release = [&](int stage) {
    if (threadIdx.x % 32 < cluster) shared.ring.empty[stage].ArriveAt(threadIdx.x % 32);
  };
  typename Ring<S::kStages>::Cursor at;
  at.Skip(side * p.steps);
  for (int tile = blockIdx.x / cluster + side * clusters, round = 0; tile < p.tiles;
       tile += 2 * clusters, ++round) {
    Fragment<S, T> fragment;
    fragment.Start(p, PlaceOf<S>(p, tile, rank));
    Pin(fragment.sums);

    if (tile >= clusters) AwaitTurn(side);
    int previous = 0;
    __builtin_assume(p.steps > 0);  // a path around the loop would make ptxas serialise the wgmmas
#pragma unroll 1
    for (int step = 0; step < p.steps; ++step, at.Advance()) {
      const uint64_t input = Descriptor<128>(shared.stages[at.stage].input),
                     weight = Descriptor<128>(shared.stages[at.stage].weight);
      shared.ring.AwaitFull(at);
      BeginProducts();
#pragma unroll
      for (int k = 0; k < kDepth / 16; ++k) {
#pragma unroll
        for (int slab = 0; slab < S::kSlabs; ++slab)
          Wgmma<T>(fragment.sums[slab], input + slab * 64 * 128 / 16 + 2 * k, weight + 2 * k);
      }
      CommitProducts();
      AwaitProducts<1>();
      if (step > 0) release(previous);
      previous = at.stage;
    }
    if (tile + clusters < p.tiles) GiveTurn(1 - side);
    AwaitProducts(fragment.sums);
    release(previous);
    at.Skip(p.steps);

    if constexpr (kNorm) {
      fragment.WriteNormalized(p, rank, shared.statistics[warp][round % 2], round / 2 % 2);
    } else {
      if (T* linear = p.activation == Activation::kNone ? p.out : p.pre_activation)
        fragment.Write(p, linear, [](float x) { return x; });
      WithActivation<T>(p.activation, [&](auto activate) { fragment.Write(p, p.out, activate); });
    }
  }
}

template <class S, class T, bool kNorm>
__global__ void __launch_bounds__(3 * kWarpgroup, 1) HopperLinear(const __grid_constant__ Params<T> p) {
  auto& shared = *SharedStorage<Shared<S>>();
  const int warp = UniformWarp(), cluster = p.stacked * p.abreast;
  if (threadIdx.x == 0) shared.ring.Init(4 * cluster);
  if (threadIdx.x == 32) PrefetchMap(p.input), PrefetchMap(p.weight);
  if (kNorm && warp == 2 && threadIdx.x % 32 < 16)
    shared.statistics[threadIdx.x % 8][threadIdx.x / 8 % 2].arrived.Init(1);
  cluster > 1 ? SyncCluster() : __syncthreads();

  if (warp >= 8) {
    ShrinkRegisters<24>();
    if (warp == 8 && ElectOne()) LoadTiles(shared, p);
    __syncwarp();
  } else {
    GrowRegisters<240>();
    MultiplyTiles<S, T, kNorm>(shared, p, warp);
  }
  if (cluster > 1) SyncCluster();  // neighbours may still signal this block's barriers
}

template <class S, class T, bool kNorm>
void LaunchLinear(const Cuda& cuda, const Linear& op, int stacked, int abreast) {
  const int64_t rows = op.out.size(0, -1), columns = op.out.dim(-1), depth = op.input.dim(-1);
  const int tiles_across = CeilDiv(columns, S::kColumns * abreast);
  const Params<T> p{
      .input = TensorMap(op.input.data, {{depth, 1, kDepth}, {rows, depth, S::kRows / abreast}}),
      // Row 8j + 2q + e of a group in shared memory is row 8q + 2j + e of the weights.
      .weight =
          TensorMap(op.weight.data, {{depth, 1, kDepth},
                                     {2, depth, 2},
                                     {4, 8 * depth, 4},
                                     {4, 2 * depth, 4},
                                     {columns / kGroup, kGroup * depth, S::kColumns / kGroup / stacked}}),
      .bias = op.bias.as<T>(),
      .residual = op.residual.as<T>(),
      .out = op.out.as<T>(),
      .pre_activation = op.pre_activation.as<T>(),
      .norm_weight = Weights<T>(op.norm_weight),
      .norm_bias = Weights<T>(op.norm_bias),
      .epsilon = op.epsilon,
      .activation = op.activation,
      .rows = static_cast<int>(rows),
      .columns = static_cast<int>(columns),
      .steps = static_cast<int>(CeilDiv(depth, kDepth)),
      .stacked = stacked,
      .abreast = abreast,
      .tiles = static_cast<int>(CeilDiv(rows, S::kRows * stacked) * tiles_across),
      .tiles_across = tiles_across};
  const auto kernel = HopperLinear<S, T, kNorm>;
  Grid grid{stacked * abreast, 3 * kWarpgroup, sizeof(Shared<S>), stacked * abreast};
  grid.blocks *= std::min(p.tiles, ResidentClusters(cuda, kernel, grid));
  Launch(cuda, kernel, grid, p);
}

}  // namespace

// `_unsupported` in jax_ops/ops/linear.py keeps other problems away.
void Run(const Cuda& cuda, const Linear& op) {
  Require(cuda.capability == 90, "this program was compiled for a Hopper GPU");
  const int64_t rows = op.out.size(0, -1), columns = op.out.dim(-1);
  Require(columns % kGroup == 0 && op.input.dim(-1) % 8 == 0 && rows < 1 << 30,
          "the kernel does not take this shape");
  for (const Tensor& buffer :
       {op.input, op.weight, op.bias, op.residual, op.out, op.pre_activation, op.norm_weight, op.norm_bias}) {
    Require(buffer.aligned(), "a buffer is not aligned to 16 bytes");
  }
  DispatchHalf(op.input, [&]<class T> {
    if (op.norm_weight) {
      Require(columns == 192 || columns == 384 || columns == 768, "a normalised row must fill a cluster");
      LaunchLinear<Large, T, true>(cuda, op, 1, columns / Large::kColumns);
    } else if (4 * CeilDiv(rows, Large::kRows) * CeilDiv(columns, Large::kColumns) < cuda.multiprocessors) {
      LaunchLinear<Small, T, false>(cuda, op, 1, 1);
    } else {
      LaunchLinear<Large, T, false>(cuda, op, rows > Large::kRows ? 2 : 1, 1);
    }
  });
}

}  // namespace jax_ops
