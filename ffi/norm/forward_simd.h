// Norms of sums of rows, on the CPU.
#include "norm/row_simd.h"

template <class T, class Sources>
void Normalize(const Cpu& cpu, const Norm& norm, const Sources& sources) {
  const int64_t width = norm.out.dim(-1);
  const RowNorm normalize(norm);
  cpu.ParallelFor(norm.out.size(0, -1), Cpu::Grain(width), [&](int64_t begin, int64_t end) {
    const Scratch values(width);
    for (int64_t row = begin; row < end; ++row) {
      const auto terms = sources(row);
      for (int64_t i = 0; !terms.mask.drops && i < width; i += kLanes) {
        Floats sum = Splat(terms.count ? 0 : NAN);
        for (int term = 0; term < terms.count; ++term) sum += Load(terms.rows[term] + i, width - i);
        Store(values + i, sum);
      }
      for (int64_t i = 0; terms.mask.drops && i < width; ++i) values[i] = terms[i];
      if (norm.sum) Narrow(values, width, norm.sum.as<T>() + row * width);
      normalize(values, norm.out.as<T>() + row * width);
    }
  });
}

void NormalizeSum(const Cpu& cpu, const AddNorm& op) {
  DispatchFloat(op.input, [&]<class T> {
    Normalize<T>(cpu, op.norm, AddNormRows<T>(op.input, op.residual, op.dropout));
  });
}

void NormalizeLookups(const Cpu& cpu, const Embedding& op) {
  DispatchFloat(op.norm.out,
                [&]<class T> { Normalize<T>(cpu, op.norm, EmbeddingRows<T>(op.tables, op.ids)); });
}
