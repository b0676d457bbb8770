// Divides a linear layer of few rows among the blocks of the streaming kernel, and launches it.
#include "gemm/stream_sm90.cuh"

namespace jax_ops {
namespace stream {
namespace {

// Half of the places for blocks keep every multiprocessor busy. A quarter more evens out their loads, if each
// split keeps some depth; the rest are for the next kernel.
int Splits(int64_t tiles, int steps, int places) {
  constexpr int kLeastSteps = 8;
  const int64_t wanted =
      std::max(places / 2 / tiles, std::min<int64_t>(places * 3 / 4 / tiles, steps / kLeastSteps));
  return Clamp(wanted, 1, std::min(steps, kMostSplits));
}

template <class S>
void LaunchTiles(const Cuda& cuda, const StepLinear& op) {
  static_assert(S::kResidents * (sizeof(Shared<S>) + 1024) <= 228 << 10);
  using T = S::T;
  const int rows = op.out.size(0, -1), depth = op.input.dim(-1), words = op.weight.bytes(-1) / 2;
  const int row_tiles = CeilDiv(rows, S::kRows), steps = CeilDiv(words, kBoxDepth);
  const int64_t tiles = CeilDiv(op.weight.dim(0), S::kWeightRows) * row_tiles;
  const int splits = Splits(tiles, steps, S::kResidents * cuda.multiprocessors);
  const Params<T> p{.weight = TensorMap(op.weight.data, {{words, 1, kBoxDepth},
                                                         {op.weight.dim(0), words, S::kWeightRows / 2}}),
                    .input = TensorMap(op.input.data, {{depth, 1, kBoxDepth}, {rows, depth, S::kRows}}),
                    .scale = op.scale.as<float>(),
                    .out_scale = op.out_scale.as<float>(),
                    .bias = op.bias.as<T>(),
                    .residual = op.residual.as<T>(),
                    .out = op.out.as<T>(),
                    .norm = {.row = op.norm_kind ? op.input.as<T>() : nullptr,
                             .weight = op.norm_weight.as<T>(),
                             .bias = op.norm_bias.as<T>(),
                             .width = depth,
                             .epsilon = op.epsilon,
                             .gain = S::kWidens ? Float8Gain(depth) : 1,
                             .is_centred = op.norm_kind == NormKind::kLayer},
                    .rows = rows,
                    .columns = static_cast<int>(op.out.dim(-1)),
                    .steps = steps,
                    .splits = splits,
                    .row_tiles = row_tiles,
                    .activation = op.activation,
                    .gated = op.gated};
  Launch(cuda, StreamWeights<S>,
         {tiles * splits, S::kThreads + 32, sizeof(Shared<S>), splits > 1 ? splits : 0}, p);
}

}  // namespace
}  // namespace stream

bool CanStream(const Cuda& cuda, const StepLinear& op) {
  const int64_t rows = op.out.size(0, -1);
  const bool takes_norm = rows == 1 && op.input.dim(-1) <= kWidestLoneRow;
  return cuda.capability == 90 && rows < 1 << 30 && op.weight.bytes(-1) % 16 == 0 && op.out.aligned() &&
         (!op.norm_kind || takes_norm) &&
         (!op.residual || (op.residual.aligned() && op.out.dim(-1) % 4 == 0));
}

void Stream(const Cuda& cuda, const StepLinear& op) {
  Require(CanStream(cuda, op), "the kernel does not take this shape");
  if (op.out.size() == 0) return;
  DispatchHalf(op.input, [&]<class T> {
    DispatchAtLeast<16, 32, 64, 128>(std::min<int64_t>(op.out.size(0, -1), 128), [&]<int kRows> {
      using namespace stream;
      op.scale ? LaunchTiles<Shape<Float8, T, kRows>>(cuda, op) : LaunchTiles<Shape<T, T, kRows>>(cuda, op);
    });
  });
}

}  // namespace jax_ops
