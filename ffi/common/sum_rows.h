// Sums of picked rows, added in float32, for both platforms: embeddings and residuals.
//
// SumRows(device, out, row_axes, sources, pick) writes the sum of the rows pick(row) of the sources. A
// kNoRow adds nothing, and a kBadRow makes the sum NaN. `out` may be a source that is read at the same row.
#pragma once

#include <cmath>

#include "common/loops.h"

#ifdef __CUDACC__
#include "common/pack.cuh"
#endif

namespace jax_ops {

// `first` and `second` have the type of the result; `extra` may be float32 instead. Any may be absent.
struct Addends {
  Tensor first, second, extra;
};

struct Picks {
  int64_t first = kNoRow, second = kNoRow, extra = kNoRow;

  HOST_DEVICE float start() const {
    return first == kBadRow || second == kBadRow || extra == kBadRow ? NAN : 0;
  }
};

namespace internal {

template <class T>
struct RowSum {
  const T *first, *second;
  Weights<T> extra;
  T* out;
  int64_t rows, width;
  bool aligned;
};

template <class T, class Pick>
void AddRows(const Cpu& cpu, const RowSum<T>& sum, Pick pick) {
  cpu.ParallelFor(sum.rows, Cpu::Grain(sum.width), [&](int64_t begin, int64_t end) {
    const auto [first, second, extra, out, rows, width, aligned] = sum;
    for (int64_t row = begin; row < end; ++row) {
      const Picks picks = pick(row);
      for (int64_t i = 0; i < width; ++i) {
        float value = picks.start();
        if (picks.first >= 0) value += first[picks.first * width + i];
        if (picks.second >= 0) value += second[picks.second * width + i];
        if (picks.extra >= 0) value += extra[picks.extra * width + i];
        out[row * width + i] = T(value);
      }
    }
  });
}

#ifdef __CUDACC__
template <class T, int kPack, class Pick>
__global__ void __launch_bounds__(kLoopThreads) AddRowsKernel(RowSum<T> sum, RowPieces pieces, Pick pick) {
  const auto share = pieces.Mine();
  if (!share) return;
  const Picks picks = pick(share.row);
  Pack<T, kPack> first[kUnitsInFlight] = {}, second[kUnitsInFlight] = {};
  share.Each([&](int i, int64_t pack) {
    if (picks.first >= 0) first[i] = LoadPack<kPack>(sum.first + picks.first * sum.width + pack * kPack);
    if (picks.second >= 0) second[i] = LoadPack<kPack>(sum.second + picks.second * sum.width + pack * kPack);
  });
  share.Each([&](int i, int64_t pack) {
    float values[kPack] = {};
    if (picks.extra >= 0) Load(values, sum.extra, picks.extra * sum.width + pack * kPack);
#pragma unroll
    for (int j = 0; j < kPack; ++j) values[j] += picks.start() + first[i][j] + second[i][j];
    Store(sum.out + share.row * sum.width + pack * kPack, values);
  });
}

template <class T, class Pick>
void AddRows(const Cuda& cuda, const RowSum<T>& sum, Pick pick) {
  constexpr int kPack = 16 / sizeof(T);
  const bool packed = sum.aligned && sum.width % kPack == 0;
  const RowPieces pieces(sum.rows, packed ? sum.width / kPack : sum.width);
  Launch(cuda, packed ? AddRowsKernel<T, kPack, Pick> : AddRowsKernel<T, 1, Pick>, pieces.grid(), sum, pieces,
         pick);
}
#endif

}  // namespace internal

template <class Device, class Pick>
void SumRows(const Device& device, const Tensor& out, int row_axes, const Addends& sources, Pick pick) {
  if (out.size() == 0) return;
  const bool aligned =
      out.aligned() && sources.first.aligned() && sources.second.aligned() && sources.extra.aligned();
  DispatchFloat(out, [&]<class T> {
    const internal::RowSum<T> sum{sources.first.as<T>(),
                                  sources.second.as<T>(),
                                  Weights<T>(sources.extra),
                                  out.as<T>(),
                                  out.size(0, row_axes),
                                  out.size(row_axes),
                                  aligned};
    internal::AddRows(device, sum, pick);
  });
}

}  // namespace jax_ops
