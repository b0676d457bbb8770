// A few lanes take each row, and pass over it three times: for its maximum, its sum and its result. Only the
// first pass reaches memory. Packs are aligned in the buffer rather than in the row, so any width is
// vectorised; the packs that hang over a row's ends are masked.
#include "common/loops.h"
#include "common/pack.cuh"
#include "common/reduce.cuh"
#include "ragged/corner_softmax.h"

namespace jax_ops {
namespace {

constexpr int kThreads = 128;

template <class T>
struct Params {
  const T* scores;
  const int32_t* lengths;
  T* out;
  int64_t rows;
  int width;
  Divider by_width, by_heads;
  bool aligned;
};

template <class T, int kLanes>
__global__ void __launch_bounds__(kThreads) Softmax(Params<T> p) {
  constexpr int kPack = 16 / sizeof(T), kStep = kLanes * kPack;
  // Lanes past the last row repeat it, to take part in the shuffles.
  const int64_t own_row = GlobalThread() / kLanes, row = min(own_row, p.rows - 1), start = row * p.width;
  const auto [head, query] = p.by_width(row);
  const int length = Clamp(p.lengths[p.by_heads(head).quotient], 0, p.width),
            keys = query < length ? length : 0;
  const int first = static_cast<int>(threadIdx.x % kLanes) * kPack - static_cast<int>(start & (kPack - 1));
  const bool may_overhang = p.aligned && (p.rows - 1 - row) * p.width >= kPack;

  const auto load = [&](float (&values)[kPack], int column) {
    if (may_overhang) {
      Load(values, p.scores + start + column);
      if (column >= 0 && column + kPack <= keys) return;
    }
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (static_cast<unsigned>(column + i) >= static_cast<unsigned>(keys)) {
        values[i] = -INFINITY;
      } else if (!may_overhang) {
        values[i] = p.scores[start + column + i];
      }
    }
  };

  float values[kPack], top = -INFINITY, sum = 0;
  for (int column = first; column < keys; column += kStep) {
    load(values, column);
    for (const float value : values) top = fmaxf(top, value);
  }
  top = Max<kLanes>(top);
  if (top == -INFINITY) top = 0;
  for (int column = first; column < keys; column += kStep) {
    load(values, column);
    for (const float value : values) sum += __expf(value - top);
  }
  sum = Sum<kLanes>(sum);
  const float scale = sum == 0 ? 0 : 1 / sum;

  if (own_row != row) return;
  for (int column = first; column < p.width; column += kStep) {
    float weights[kPack] = {};
    if (column < keys) {
      load(values, column);
#pragma unroll
      for (int i = 0; i < kPack; ++i) weights[i] = column + i < keys ? __expf(values[i] - top) * scale : 0;
    }
    if (p.aligned && column >= 0 && column + kPack <= p.width) {
      Store(p.out + start + column, weights);
      continue;
    }
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (0 <= column + i && column + i < p.width) p.out[start + column + i] = T(weights[i]);
    }
  }
}

}  // namespace

void Run(const Cuda& cuda, const CornerSoftmax& op) {
  DispatchFloat(op.scores, [&]<class T> {
    const int width = op.scores.dim(3);
    const Params<T> p{op.scores.as<T>(),
                      op.lengths.as<int32_t>(),
                      op.out.as<T>(),
                      op.scores.size(0, 3),
                      width,
                      Divider(width),
                      Divider(op.scores.dim(1)),
                      op.scores.aligned() && op.out.aligned()};
    const bool narrow = width * sizeof(T) <= 1024;
    Launch(cuda, narrow ? Softmax<T, 8> : Softmax<T, 32>,
           {CeilDiv(p.rows * (narrow ? 8 : 32), kThreads), kThreads}, p);
  });
}

}  // namespace jax_ops
