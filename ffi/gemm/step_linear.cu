// The linear layer of a decoding step, where Hopper's kernel does not serve. Its time is latency, not
// arithmetic, so a block asks for everything that it needs at once, and waits for memory a single time.
//
// A block has 16 input rows and some tiles of 8 weight rows, and its warps share out the inner axis in steps
// of 32. Lane (r, c) takes elements 8c to 8c + 7 of a step from input rows r and r + 8 and from weight row r.
// That is not mma's order, but a sum does not mind as long as both sides agree. Weights wait in shared
// memory, where only the thread that asked for them reads them.
#include "common/launch.cuh"
#include "common/load_if.cuh"
#include "common/mma.cuh"
#include "common/reduce.cuh"
#include "gemm/activation.cuh"
#include "gemm/step_linear.h"

namespace jax_ops {
namespace {

constexpr int kRows = 16;
constexpr int kMostTiles = 12;

template <class T>
struct Params {
  const T *input, *weight, *bias, *norm_weight, *norm_bias, *residual;
  T* out;
  int rows, columns, inner, tiles;
  float epsilon;
  Activation activation;
  bool gated;
  bool centred;  // a layer norm, not an RMS norm

  // Slots number the weight's rows so that a gate and its value are neighbours, and meet in one lane.
  __device__ int64_t WeightRow(int slot) const {
    return (slot & gated) * columns + min(slot >> gated, columns - 1);
  }
};

// Sums for a row's statistics. They are taken from its first value, which keeps the variance's digits.
struct Moments {
  float origin = 0, sum = 0, squares = 0;

  template <class T>
  __device__ void Add(const Pack<T, 8>& values) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      sum += values[i] - origin, squares += (values[i] - origin) * (values[i] - origin);
  }
};

// Two neighbouring slots of one row, which one thread finishes.
template <class T>
struct Outputs {
  struct Addends {
    Pack<T, 2> biases[2], residuals[2];
  };

  const Params<T>& p;
  int slot, count;
  int64_t at;

  __device__ Outputs(const Params<T>& p, bool real, int row, int slot) : p(p), slot(slot) {
    const int column = slot >> p.gated;
    at = int64_t{row} * p.columns + column;
    count = real && row < p.rows ? Clamp(p.columns - column, 0, 2 - p.gated) : 0;
  }

  __device__ Addends Load(bool may_have_residual) const {
    const auto bias = [&](int i) { return LoadIf<1>(count && p.bias, p.bias + p.WeightRow(slot + i)); };
    const auto residual = [&](int i) {
      return may_have_residual ? LoadIf<1>(i < count && p.residual, p.residual + at + i) : Pack<T, 2>{};
    };
    return {{bias(0), bias(1)}, {residual(0), residual(1)}};
  }

  __device__ void Finish(float2 sums, const Addends& addends) const {
    float first = sums.x + addends.biases[0][0], second = sums.y + addends.biases[1][0];
    WithActivation<T>(p.activation, [&](auto activate) {
      first = activate(first) * (p.gated ? second : 1);
      second = activate(second);
    });
    p.out[at] = T(first + addends.residuals[0][0]);
    if (count == 2) p.out[at + 1] = T(second + addends.residuals[1][0]);
  }
};

template <class T, bool kNorm, int kSteps, int kWarps>
__global__ void __launch_bounds__(32 * kWarps, 24 / kWarps) Project(const __grid_constant__ Params<T> p) {
  constexpr int kStride = 32 * kWarps, kSpan = kSteps * kStride;
  struct Tile {
    Pack<T, 8> weights[kSteps][kStride];
    float2 sums[kWarps][kRows * 4];
  };
  extern __shared__ uint4 shared[];
  Tile* tiles = reinterpret_cast<Tile*>(shared);

  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, r = lane / 4, c = lane % 4,
            own_k = 32 * warp + 8 * c;
  const unsigned row_tiles = CeilDiv(p.rows, kRows);
  const int first_row = blockIdx.x % row_tiles * kRows, first_slot = blockIdx.x / row_tiles * 8 * p.tiles;
  const auto has_row = [&](int half) { return first_row + r + 8 * half < p.rows; };
  const auto input_row = [&](int half) { return p.input + int64_t{first_row + r + 8 * half} * p.inner; };

  Pack<T, 8> inputs[kSteps][2], gains[kSteps], shifts[kSteps];
  const auto load_weights = [&](int start) {
#pragma unroll 1
    for (int tile = 0; tile < p.tiles; ++tile) {
      const T* row = p.weight + p.WeightRow(first_slot + 8 * tile + r) * p.inner;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int k = start + step * kStride + own_k;
        CopyAsync(SharedAddress(&tiles[tile].weights[step][threadIdx.x]), row + (k < p.inner ? k : 0),
                  k < p.inner);
      }
    }
    CommitCopies();
#pragma unroll
    for (int step = 0; kNorm && step < kSteps; ++step) {
      const int k = start + step * kStride + own_k;
      gains[step] = LoadIf<8>(k < p.inner, p.norm_weight + k);
      shifts[step] = LoadIf<8>(k < p.inner && p.norm_bias, p.norm_bias + k);
    }
  };
  const auto load_inputs = [&](int start) {
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const int k = start + i / 2 * kStride + own_k;
      inputs[i / 2][i % 2] = LoadIf<8>(k < p.inner && has_row(i % 2), input_row(i % 2) + k);
    }
  };
  AdmitSuccessor();
  load_weights(0);
  AwaitPredecessor();
  load_inputs(0);
  const Pack<T, 2> origins[] = {LoadIf<1>(kNorm && p.centred && has_row(0), input_row(0)),
                                LoadIf<1>(kNorm && p.centred && has_row(1), input_row(1))};

  // In the end, two warps finish a tile at a time.
  constexpr int kTurns = CeilDiv(kMostTiles, kWarps / 2);
  const auto own_tile = [&](int turn) { return turn * kWarps / 2 + warp / 2; };
  const auto outputs = [&](int turn) {
    return Outputs<T>(p, own_tile(turn) < p.tiles, first_row + warp % 2 * 8 + r,
                      first_slot + 8 * own_tile(turn) + 2 * c);
  };
  typename Outputs<T>::Addends addends[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) addends[turn] = outputs(turn).Load(!kNorm);

  float means[2], scales[2];
  if constexpr (kNorm) {
    __shared__ float2 warp_moments[kRows][kWarps];
    Moments moments[] = {{origins[0][0]}, {origins[1][0]}};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (has_row(half)) {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          if (step * kStride + own_k < p.inner) moments[half].Add(inputs[step][half]);
        }
#pragma unroll 1
        for (int k = kSpan + own_k; k < p.inner; k += kStride)
          moments[half].Add(LoadPack<8>(input_row(half) + k));
      }
      const float2 sums{Sum<4>(moments[half].sum), Sum<4>(moments[half].squares)};
      if (c == 0) warp_moments[r + 8 * half][warp] = sums;
    }
    __syncthreads();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sum = 0, squares = 0;
#pragma unroll
      for (int i = 0; i < kWarps; i += 4) {
        sum += warp_moments[r + 8 * half][i + c].x, squares += warp_moments[r + 8 * half][i + c].y;
      }
      const float share = __fdividef(1, p.inner), offset = p.centred ? Sum<4>(sum) * share : 0;
      means[half] = moments[half].origin + offset;
      scales[half] = rsqrtf(fmaxf(Sum<4>(squares) * share - offset * offset, 0) + p.epsilon);
    }
  }

#pragma unroll 1
  for (int start = 0; start < p.inner; start += kSpan) {
    if (start > 0) load_weights(start), load_inputs(start);
#pragma unroll
    for (int half = 0; kNorm && half < 2; ++half) {
      if (!has_row(half)) break;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        Pack<T, 8>& x = inputs[step][half];
        const auto normed = [&](int i) {
          return (x[i] - means[half]) * scales[half] * gains[step][i] + shifts[step][i];
        };
#pragma unroll
        for (int i = 0; i < 4; ++i) x.parts[i] = PackPair<T>(normed(2 * i), normed(2 * i + 1));
      }
    }
    AwaitCopies();
#pragma unroll 2
    for (int tile = 0; tile < p.tiles; ++tile) {
      float2 &upper = tiles[tile].sums[warp][lane], &lower = tiles[tile].sums[warp][32 + lane];
      float sums[4] = {};
      if (start > 0) sums[0] = upper.x, sums[1] = upper.y, sums[2] = lower.x, sums[3] = lower.y;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint32_t *top = inputs[step][0].parts, *bottom = inputs[step][1].parts;
        const Pack<T, 8> w = tiles[tile].weights[step][threadIdx.x];
        Mma<T>(sums, {top[0], bottom[0], top[1], bottom[1]}, w.parts[0], w.parts[1]);
        Mma<T>(sums, {top[2], bottom[2], top[3], bottom[3]}, w.parts[2], w.parts[3]);
      }
      upper = {sums[0], sums[1]}, lower = {sums[2], sums[3]};
    }
  }
  __syncthreads();

#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    if (outputs(turn).count == 0) break;
    float2 total = {};
#pragma unroll
    for (const auto& sums : tiles[own_tile(turn)].sums) {
      total.x += sums[threadIdx.x % 64].x, total.y += sums[threadIdx.x % 64].y;
    }
    outputs(turn).Finish(total, addends[turn]);
  }
}

template <class T, bool kNorm, int kSteps, int kWarps>
void LaunchProject(const Cuda& cuda, Params<T> p) {
  constexpr int kTileBytes = kWarps * (kSteps * 32 * 16 + kRows * 8 * sizeof(float));
  const int room = std::min(kMostTiles, (cuda.capability == 90 ? 224 : 96) * 1024 / kTileBytes);
  const int row_tiles = CeilDiv(p.rows, kRows), all_tiles = CeilDiv(p.columns * (1 + p.gated), 8);
  // One block to a multiprocessor if that covers the weight; otherwise two, so that one is always loading.
  p.tiles = CeilDiv(all_tiles, std::max(1, cuda.multiprocessors / row_tiles));
  if (p.tiles > room) p.tiles = kWarps == 12 ? room / 2 : room;
  Launch(cuda, Project<T, kNorm, kSteps, kWarps>,
         {int64_t{CeilDiv(all_tiles, p.tiles)} * row_tiles, 32 * kWarps, p.tiles * kTileBytes}, p);
}

}  // namespace

void Run(const Cuda& cuda, const StepLinear& op) {
  Require(op.input.dim(-1) > 0 && op.input.dim(-1) % 8 == 0 && op.input.aligned() && op.weight.aligned() &&
              op.norm_weight.aligned() && op.norm_bias.aligned(),
          "rows must be aligned to 16 bytes");
  if (CanStream(cuda, op)) return Stream(cuda, op);
  DispatchHalf(op.input, [&]<class T> {
    const Params<T> p{op.input.as<T>(),
                      op.weight.as<T>(),
                      op.bias.as<T>(),
                      op.norm_weight.as<T>(),
                      op.norm_bias.as<T>(),
                      op.residual.as<T>(),
                      op.out.as<T>(),
                      static_cast<int>(op.out.size(0, -1)),
                      static_cast<int>(op.out.dim(-1)),
                      static_cast<int>(op.input.dim(-1)),
                      0,
                      op.epsilon,
                      op.activation,
                      op.gated,
                      op.norm_kind == NormKind::kLayer};
    if (op.norm_weight) return LaunchProject<T, true, 2, 12>(cuda, p);
    p.inner <= 768 ? LaunchProject<T, false, 2, 12>(cuda, p) : LaunchProject<T, false, 6, 16>(cuda, p);
  });
}

}  // namespace jax_ops
