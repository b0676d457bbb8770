// Masks whose rows are each one run of a value between zeros, for both platforms.
//
// FillSpans(device, out, filler, span) writes `filler` to the columns span(row) of out's last axis, and zero
// to the others.
#pragma once

#include "common/loops.h"

namespace jax_ops {

// Columns [begin, end). They may lie outside the row.
struct ColumnSpan {
  int64_t begin, end;
};

template <class SpanOf>
void FillSpans(const Cpu& cpu, const Tensor& out, Filler filler, SpanOf span_of) {
  const int64_t width = out.dim(-1), size = out.element_bytes;
  cpu.ParallelFor(out.size(0, -1), Cpu::Grain(width * size / 4), [&](int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) {
      const ColumnSpan span = span_of(row);
      const int64_t begin = Clamp(span.begin, 0, width), end = Clamp(span.end, begin, width);
      char* to = static_cast<char*>(out.data) + row * width * size;
      std::memset(to, 0, width * size);
      internal::Repeat(to + begin * size, (end - begin) * size, filler);
    }
  });
}

#ifdef __CUDACC__
namespace internal {

template <class Unit, class SpanOf>
__global__ void __launch_bounds__(kLoopThreads)
    FillSpansKernel(Unit* out, int64_t width, RowPieces pieces, Filler filler, SpanOf span_of) {
  const auto share = pieces.Mine();
  if (!share) return;
  const ColumnSpan span = span_of(share.row);
  const Unit filled = filler.Repeated<Unit>();
  // Counted in bytes from this thread's first unit, the span's ends fit an int.
  constexpr int kBytes = sizeof(Unit), kPartBytes = sizeof(filled.parts[0]);
  const auto near = [&](int64_t column) {
    return static_cast<int>(Clamp(column * filler.element_bytes - share.first * kBytes, 0, 1 << 20));
  };
  const auto bytes_below = [](int count) { return __funnelshift_lc(~0u, 0, 8 * max(count, 0)); };
  const int begin = near(span.begin), end = near(span.end);
  share.Each([&](int i, int64_t column) {
    Unit unit = filled;
#pragma unroll
    for (int part = 0; part < kBytes / kPartBytes; ++part) {
      const int at = i * share.step * kBytes + part * kPartBytes;
      unit.parts[part] &= bytes_below(end - at) & ~bytes_below(begin - at);
    }
    out[share.row * width + column] = unit;
  });
}

}  // namespace internal

template <class SpanOf>
void FillSpans(const Cuda& cuda, const Tensor& out, Filler filler, SpanOf span_of) {
  using namespace internal;
  if (out.size() == 0) return;
  DispatchUnit(out.bytes(-1), nullptr, out.data, [&]<class Unit> {
    const int64_t width = out.bytes(-1) / sizeof(Unit);
    const RowPieces pieces(out.size(0, -1), width);
    Launch(cuda, FillSpansKernel<Unit, SpanOf>, pieces.grid(), static_cast<Unit*>(out.data), width, pieces,
           filler, span_of);
  });
}
#endif

}  // namespace jax_ops
