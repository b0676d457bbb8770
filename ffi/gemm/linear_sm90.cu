// The fused linear layer on Hopper: persistent blocks, TMA and wgmma.
//
// Two warpgroups take a block's tiles in turn, so that one has the tensor cores while the other runs its
// epilogue. They never touch global memory: one thread loads the operands, and a warp for each strip of the
// tile brings in the residual and takes out the result.
//
// The blocks of a cluster share their loads by multicast. Without a norm a cluster is a column of blocks,
// which share the weights. With one it is a row of blocks, which share the input, and exchange the statistics
// of their parts of each row.
#include "gemm/epilogue_sm90.cuh"
#include "gemm/linear_backward.h"

namespace jax_ops {
namespace {

constexpr int kLoaderWarp = 8;   // after the two warpgroups; the strips' warps follow it
constexpr int kWeightWarp = 11;  // for small tiles, whose one strip leaves it free

template <bool kInput, bool kWeight, class S, class T>
__device__ void LoadOperands(Shared<S>& shared, const Params<T>& p) {
  if (kInput) AwaitPredecessor();
  const int own_rows = (ClusterRank() & (p.cluster_columns - 1)) * S::kRows / p.cluster_columns;
  const int own_columns = (ClusterRank() & (p.cluster_rows - 1)) * S::kColumns / p.cluster_rows;
  typename Ring<S::kStages>::Cursor at;
  for (int tile = ClusterIndex(); tile < p.tiles; tile += ClusterCount()) {
    const Place place = PlaceOf<S>(p, tile);
    for (int step = 0; step < p.steps; ++step, at.Advance()) {
      auto& stage = shared.stages[at.stage];
      Barrier& full = shared.ring.full[at.stage];
      shared.ring.AwaitEmpty(at);
      full.ArriveExpecting(kInput * sizeof(stage.input) + kWeight * sizeof(stage.weight));
      if (kInput)
        LoadBox(stage.input[own_rows], p.input, full, int2{step * kDepth, place.row + own_rows},
                p.cluster_columns);
      if constexpr (kWeight && S::kGated) {
        // In a cluster of two, one block loads the gates for both, and the other the values.
        for (int part = ClusterRank(); part < S::kParts; part += p.cluster_rows) {
          LoadBox(stage.weight[part * S::kColumns], p.weight, full,
                  int2{step * kDepth, part * p.columns + place.column}, p.cluster_rows);
        }
      } else if constexpr (kWeight && S::kBackward) {
        const int own_depth = ClusterRank() * kDepth / p.cluster_rows;
        for (int strip = 0; strip < S::kStrips; ++strip) {
          LoadBox(stage.weight[strip * kDepth + own_depth], p.weight, full,
                  int2{place.column + strip * S::kStripColumns, step * kDepth + own_depth}, p.cluster_rows);
        }
      } else if (kWeight) {
        LoadBox(stage.weight[own_columns], p.weight, full, int2{step * kDepth, place.column + own_columns},
                p.cluster_rows);
      }
    }
  }
}

// Each lane adds up a pair of a written strip's columns, while the strip is being stored.
template <class S, class T>
__device__ void SumColumns(const Strip<S>& strip, Place place, int column, const Params<T>& p) {
  const int lane = threadIdx.x % 32, own = column + 2 * lane;
  for (int slab = 0; slab < place.slabs && place.row + slab * kSlabRows < p.rows && own < p.columns; ++slab) {
    const auto* pairs = reinterpret_cast<const uint32_t*>(strip.values[slab]) + lane % 4;
    float2 sums{};
#pragma unroll 16
    for (int row = 0; row < kSlabRows; ++row) {
      const float2 pair = UnpackPair<T>(pairs[Swizzled<S::kStripColumns>(row, lane / 4) / 4]);
      sums.x += pair.x, sums.y += pair.y;
    }
    *reinterpret_cast<float2*>(p.slab_sums + int64_t{place.row / kSlabRows + slab} * p.columns + own) = sums;
  }
  FenceBeforeAsyncAccess();  // the next tile's residual overwrites what was read
}

template <class S, class T, bool kNorm>
__device__ void ServeStrip(Strip<S>& strip, int index, const Params<T>& p) {
  const int lane = threadIdx.x % 32;
  const bool is_leader = ElectOne();
  int side = 0, parity = 0;
  for (int tile = ClusterIndex(); tile < p.tiles; tile += ClusterCount(), side ^= 1) {
    const Place place = PlaceOf<S>(p, tile);
    const int column = place.column + index * S::kStripColumns;
    if (const int own = column + 2 * lane; 2 * lane < S::kStripColumns && own < p.columns) {
#pragma unroll
      for (int part = 0; part < S::kParts; ++part) {
        const int at = part * p.columns + own;
        strip.bias[part][lane] = p.bias ? float2{p.bias[at], p.bias[at + 1]} : float2{};
      }
      if (kNorm) strip.norm_weight[lane] = {p.norm_weight[own], p.norm_weight[own + 1]};
      if (kNorm) strip.norm_bias[lane] = {p.norm_bias[own], p.norm_bias[own + 1]};
    }
    AwaitPredecessor();
    for (int slab = 0; is_leader && p.has_residual && slab < place.slabs; ++slab) {
      LoadBox(strip.values[slab], p.residual, strip.ready[side], int2{column, place.row + slab * kSlabRows});
    }
    for (int out = 0; out < p.out_count; ++out, parity ^= 1) {
      // Every lane arrives, for the part of the bias that it wrote.
      strip.ready[side].ArriveExpecting(is_leader && p.has_residual ? place.slabs * sizeof(strip.values[0])
                                                                    : 0);
      // The next residual cannot load before this tile is stored, but it can come as far as L2.
      if (is_leader && p.has_residual && tile + ClusterCount() < p.tiles) {
        const Place next = PlaceOf<S>(p, tile + ClusterCount());
        for (int slab = 0; slab < next.slabs; ++slab) {
          PrefetchBox(p.residual, {next.column + index * S::kStripColumns, next.row + slab * kSlabRows});
        }
      }
      strip.written.Await(parity);
      for (int slab = 0; is_leader && slab < place.slabs; ++slab) {
        StoreBox(strip.values[slab], p.outs[out], {column, place.row + slab * kSlabRows});
      }
      if (S::kBackward && p.slab_sums) SumColumns(strip, place, column, p);
      if (is_leader) AwaitStores();
      __syncwarp();
    }
  }
}

// Named barriers 1 and 2 pass the tensor cores from one warpgroup to the other.
__device__ void AwaitTurn(int side) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + side), "n"(2 * kWarpgroup) : "memory");
}
__device__ void GiveTurn(int side) {
  asm volatile("bar.arrive %0, %1;" ::"r"(1 + side), "n"(2 * kWarpgroup) : "memory");
}

template <class S, class T, bool kNorm>
__device__ void MultiplyTiles(Shared<S>& shared, const Params<T>& p, int warp) {
  // A stage is written by every block of the cluster, so each of them hears when it is free.
  const auto release = [&](int stage) {
    if (threadIdx.x % 32 < p.cluster()) shared.ring.empty[stage].ArriveAt(threadIdx.x % 32);
  };
  const int side = warp / 4;
  int parity = 0;
  typename Ring<S::kStages>::Cursor at;
  at.Skip(side * p.steps);
  for (int tile = ClusterIndex() + side * ClusterCount(); tile < p.tiles; tile += 2 * ClusterCount()) {
    float sums[S::kSlabs][S::kWeightRows / 8][4] = {};
    Pin(sums);
    const auto multiply = [&]<int kSlabs> {
      int previous = 0;
      __builtin_assume(p.steps > 0);  // a path around the loop would make ptxas serialise the wgmmas
#pragma unroll 1
      for (int step = 0; step < p.steps; ++step, at.Advance()) {
        const uint64_t input = Descriptor<128>(shared.stages[at.stage].input),
                       weight =
                           Descriptor<128, S::kBackward ? kDepth * 128 : 16>(shared.stages[at.stage].weight);
        constexpr int kWeightStride = S::kBackward ? 128 : 2;  // 16 of the depth, in a descriptor's units
        shared.ring.AwaitFull(at);
        BeginProducts();
#pragma unroll
        for (int i = 0; i < kDepth / 16 * kSlabs; ++i) {
          const int k = i / kSlabs, slab = i % kSlabs;
          Wgmma<T, S::kBackward>(sums[slab], input + slab * kSlabRows * 128 / 16 + 2 * k,
                                 weight + kWeightStride * k, true);
        }
        CommitProducts();
        AwaitProducts<1>();
        if (step > 0) release(previous);
        previous = at.stage;
      }
      if (tile + ClusterCount() < p.tiles) GiveTurn(1 - side);
      AwaitProducts(sums);
      release(previous);
    };
    if (tile >= ClusterCount()) AwaitTurn(side);
    S::kSlabs > 1 && tile >= p.whole_tiles ? multiply.template operator()<1>()
                                           : multiply.template operator()<S::kSlabs>();
    at.Skip(p.steps);

    Epilogue<S, T> epilogue{sums, shared, side, parity};
    const auto unchanged = [](float x) { return x; };
    if constexpr (kNorm) {
      epilogue.WriteNormalized(p, shared.statistics[warp]);
    } else if constexpr (S::kGated) {
      epilogue.WriteGated(p);
    } else if (S::kBackward && p.activation == Activation::kGelu) {
      epilogue.WriteGeluGradient();
    } else if (S::kBackward || p.has_residual) {
      epilogue.template Write<true>(unchanged);
    } else {
      if (p.out_count == 2 || p.activation == Activation::kNone) epilogue.template Write<false>(unchanged);
      WithActivation<T>(p.activation, [&](auto activate) { epilogue.template Write<false>(activate); });
    }
  }
}

template <class S, class T, bool kNorm>
__global__ void __launch_bounds__(3 * kWarpgroup, S::kIsSmall ? 2 : 1)
    HopperLinear(const __grid_constant__ Params<T> p) {
  AdmitSuccessor();
  auto& shared = *SharedStorage<Shared<S>>();
  const int warp = UniformWarp(), lane = threadIdx.x % 32, strip = warp - kLoaderWarp - 1;
  if (warp == 0) shared.ring.Init(4 * p.cluster(), S::kIsSmall ? 2 : 1);
  if (warp == 1 && kNorm && lane < 8) shared.statistics[lane].arrived.Init(1);
  if (warp == kLoaderWarp && lane == 0) PrefetchMap(p.input), PrefetchMap(p.weight), PrefetchMap(p.outs[0]);
  if (0 <= strip && strip < S::kStrips && lane < 3) {
    (lane < 2 ? shared.strips[strip].ready[lane] : shared.strips[strip].written)
        .Init(lane < 2 ? 32 : kWarpgroup);
  }
  __syncthreads();
  if (p.cluster() > 1) SyncCluster();

  if (warp >= kLoaderWarp) {
    if (!S::kIsSmall) ShrinkRegisters<40>();
    if (warp == kLoaderWarp) {
      if (ElectOne()) LoadOperands<true, !S::kIsSmall>(shared, p);
    } else if (S::kIsSmall && warp == kWeightWarp) {
      if (ElectOne()) LoadOperands<false, true>(shared, p);
    } else if (strip < S::kStrips) {
      ServeStrip<S, T, kNorm>(shared.strips[strip], strip, p);
    }
    __syncwarp();
  } else {
    if (!S::kIsSmall) GrowRegisters<232>();
    MultiplyTiles<S, T, kNorm>(shared, p, warp);
  }
  if (p.cluster() > 1) SyncCluster();  // neighbours may still signal this block's barriers
}

template <class S, class T, bool kNorm>
void LaunchLinear(const Cuda& cuda, const Linear& op, int cluster_rows, int cluster_columns,
                  float* slab_sums = nullptr) {
  const int64_t rows = op.out.size(0, -1), columns = op.out.dim(-1), depth = op.input.dim(-1);
  const auto kernel = HopperLinear<S, T, kNorm>;
  Grid grid{cluster_rows * cluster_columns, 3 * kWarpgroup, sizeof(Shared<S>),
            cluster_rows * cluster_columns};
  const int clusters = ResidentClusters(cuda, kernel, grid);
  const int tiles_across = CeilDiv(columns, S::kColumns * cluster_columns),
            tiles = CeilDiv(rows, S::kRows * cluster_rows) * tiles_across;
  const int halved = S::kSlabs > 1 && tiles % clusters <= clusters / 2 ? tiles % clusters : 0;
  const auto strips_of = [&](const Tensor& tensor, int part = 0) {
    return TensorMap(tensor.as<T>() + part * columns,
                     {{columns, 1, S::kStripColumns}, {rows, tensor.dim(-1), kSlabRows}});
  };
  const int weight_box = S::kGated ? S::kColumns : (S::kBackward ? kDepth : S::kColumns) / cluster_rows;
  const int64_t weight_row = op.weight.dim(1);
  Params<T> p{
      .input = TensorMap(op.input.data, {{depth, 1, kDepth}, {rows, depth, S::kRows / cluster_columns}}),
      .weight =
          TensorMap(op.weight.data, {{weight_row, 1, kDepth}, {op.weight.dim(0), weight_row, weight_box}}),
      .residual = op.residual ? strips_of(op.residual) : CUtensorMap{},
      .bias = op.bias.as<T>(),
      .slab_sums = slab_sums,
      .norm_weight = Weights<T>(op.norm_weight),
      .norm_bias = Weights<T>(op.norm_bias),
      .epsilon = op.epsilon,
      .activation = op.activation,
      .has_residual = static_cast<bool>(op.residual),
      .out_count = op.pre_activation ? S::kParts + 1 : 1,
      .rows = static_cast<int>(rows),
      .columns = static_cast<int>(columns),
      .steps = static_cast<int>(CeilDiv(depth, kDepth)),
      .cluster_rows = cluster_rows,
      .cluster_columns = cluster_columns,
      .tiles = tiles + halved,
      .whole_tiles = tiles - halved,
      .tiles_across = tiles_across,
      // Layers with and without a residual take turns, so each starts on the rows that are still in L2.
      .last_tile = op.residual ? 0 : tiles - 1};
  for (int part = 0; part < p.out_count - 1; ++part) p.outs[part] = strips_of(op.pre_activation, part);
  p.outs[p.out_count - 1] = strips_of(op.out);
  grid.blocks *= std::min(p.tiles, clusters);
  Launch(cuda, kernel, grid, p);
}

template <class LargeTile, class SmallTile, class T>
void LaunchWithoutNorm(const Cuda& cuda, const Linear& op) {
  const int64_t rows = op.out.size(0, -1), columns = op.out.dim(-1);
  if (5 * CeilDiv(rows, LargeTile::kRows) * CeilDiv(columns, LargeTile::kColumns) < cuda.multiprocessors) {
    LaunchLinear<SmallTile, T, false>(cuda, op, 1, 1);
  } else {
    LaunchLinear<LargeTile, T, false>(cuda, op, rows > LargeTile::kRows ? 2 : 1, 1);
  }
}

// jax_ops/ops/linear/limits.py keeps other problems away.
void RequireSupport(const Cuda& cuda, const Tensor& input, const Tensor& out) {
  Require(cuda.capability == 90, "this program was compiled for a Hopper GPU");
  Require(out.dim(-1) % 8 == 0 && input.dim(-1) % 8 == 0 && out.size(0, -1) < 1 << 30,
          "the kernel does not take this shape");
}

}  // namespace

void Run(const Cuda& cuda, const Linear& op) {
  RequireSupport(cuda, op.input, op.out);
  const int64_t columns = op.out.dim(-1);
  Require(!(op.pre_activation || op.gated) || op.activation != Activation::kNone, "there is no activation");
  DispatchHalf(op.input, [&]<class T> {
    if (op.norm_weight) {
      Require(op.residual && (columns == 384 || columns == 768), "a normalised row must fill a cluster");
      LaunchLinear<Large, T, true>(cuda, op, 1, columns / Large::kColumns);
    } else if (op.gated) {
      LaunchWithoutNorm<LargeGated, SmallGated, T>(cuda, op);
    } else {
      LaunchWithoutNorm<Large, Small, T>(cuda, op);
    }
  });
}

void Run(const Cuda& cuda, const LinearBackward& op) {
  RequireSupport(cuda, op.cotangent, op.out);
  const Linear product{.input = op.cotangent,
                       .weight = op.weight,
                       .out = op.out,
                       .activation = op.gelu_input ? Activation::kGelu : Activation::kNone,
                       .residual = op.gelu_input ? op.gelu_input : op.addend};
  const int64_t rows = op.out.size(0, -1), slabs = CeilDiv(rows, kSlabRows);
  Require(!op.gelu_input || op.d_bias.Strips(slabs) == slabs, "the workspace is too small");
  DispatchHalf(op.out, [&]<class T> {
    LaunchLinear<LargeBackward, T, false>(cuda, product, rows > LargeBackward::kRows ? 2 : 1, 1,
                                          op.d_bias.strips());
  });
  if (op.gelu_input) op.d_bias.Finish(cuda, slabs);
}

}  // namespace jax_ops
