// Neighbouring lanes take a row and hold it in registers; what does not fit there is read again from the
// cache. Packs are aligned in the buffer rather than in the row, so any width is vectorised, and the packs
// that hang over a row's ends are masked.
#include "common/loops.h"
#include "common/mma.cuh"
#include "common/pack.cuh"
#include "common/reduce.cuh"
#include "ragged/corner_softmax.h"

namespace jax_ops {
namespace {

constexpr int kThreads = 128;
constexpr int kHeld = 4;  // packs in a lane's registers

template <class T>
struct Row {
  static constexpr int kPack = 16 / sizeof(T);
  const T* scores;
  T* out;
  int keys, width;
  bool aligned, may_overhang;

  // Whatever lies in the buffer at these columns.
  __device__ Pack<T, kPack> Fetch(int column) const {
    if (may_overhang) return LoadPack<kPack>(scores + column);
    T elements[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i) elements[i] = scores[Clamp(column + i, 0, width - 1)];
    Pack<T, kPack> pack;
    memcpy(&pack, elements, sizeof(pack));
    return pack;
  }

  __device__ void Mask(float (&values)[kPack], int column, float outside) const {
    if (column >= 0 && column + kPack <= keys) return;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (static_cast<unsigned>(column + i) >= static_cast<unsigned>(keys)) values[i] = outside;
    }
  }

  __device__ void Unpack(float (&values)[kPack], const Pack<T, kPack>& pack, int column) const {
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] = pack[i];
    Mask(values, column, -INFINITY);
  }

  __device__ void Write(float (&weights)[kPack], int column, float scale) const {
    for (float& weight : weights) weight *= scale;
    if (isnan(scale)) Mask(weights, column, 0);
    if (aligned && column >= 0 && column + kPack <= width) return Store(out + column, weights);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (static_cast<unsigned>(column + i) < static_cast<unsigned>(width)) out[column + i] = T(weights[i]);
    }
  }
};

template <class T>
struct Params {
  const T* scores;
  const int32_t* lengths;
  T* out;
  int64_t rows;
  int width;
  Divider by_width, by_sequence;
  bool aligned;
};

template <class T, int kLanes>
__global__ void __launch_bounds__(kThreads) Softmax(Params<T> p) {
  constexpr int kPack = Row<T>::kPack, kStep = kLanes * kPack;
  // Lanes past the last row repeat it, to take part in the shuffles.
  const int64_t own = GlobalThread() / kLanes, index = min(own, p.rows - 1), start = index * p.width;
  const int length = Clamp(p.lengths[p.by_sequence(index).quotient], 0, p.width);
  const Row<T> row{p.scores + start, p.out + start, p.by_width(index).remainder < length ? length : 0,
                   p.width,          p.aligned,     p.aligned && (p.rows - 1 - index) * p.width >= kPack};
  const int first = static_cast<int>(threadIdx.x % kLanes) * kPack - static_cast<int>(start & (kPack - 1));
  const int rest = first + kHeld * kStep;

  Pack<T, kPack> packs[kHeld] = {};
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (first + i * kStep < row.keys) packs[i] = row.Fetch(first + i * kStep);
  }
  float held[kHeld][kPack] = {}, values[kPack], top = -INFINITY, sum = 0;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (first + i * kStep >= row.keys) break;
    row.Unpack(held[i], packs[i], first + i * kStep);
    for (const float value : held[i]) top = fmaxf(top, value);
  }
#pragma unroll 1
  for (int column = rest; column < row.keys; column += kStep) {
    row.Unpack(values, row.Fetch(column), column);
    for (const float value : values) top = fmaxf(top, value);
  }
  top = Max<kLanes>(top);
  if (top == -INFINITY) top = 0;

  const auto weigh = [top](float score) { return Exp2((score - top) * kLog2E); };
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (first + i * kStep >= row.keys) break;
    for (float& value : held[i]) sum += value = weigh(value);
  }
#pragma unroll 1
  for (int column = rest; column < row.keys; column += kStep) {
    row.Unpack(values, row.Fetch(column), column);
    for (const float value : values) sum += weigh(value);
  }
  sum = Sum<kLanes>(sum);
  const float scale = sum == 0 ? 0 : __fdividef(1, sum);

  if (own != index) return;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (first + i * kStep < row.width) row.Write(held[i], first + i * kStep, scale);
  }
#pragma unroll 1
  for (int column = rest; column < row.width; column += kStep) {
    row.Unpack(values, column < row.keys ? row.Fetch(column) : Pack<T, kPack>{}, column);
    for (float& value : values) value = weigh(value);
    row.Write(values, column, scale);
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
                      Divider(op.scores.size(1, 3)),
                      op.scores.aligned() && op.out.aligned()};
    DispatchAtLeast<4, 8, 16, 32>(std::min(32, CeilDiv(width, kHeld * Row<T>::kPack)), [&]<int kLanes> {
      Launch(cuda, Softmax<T, kLanes>, {CeilDiv(p.rows * kLanes, kThreads), kThreads}, p);
    });
  });
}

}  // namespace jax_ops
