// A layer norm's gradient in one pass over memory. With x the normalised row and g = cotangent * weight,
//
//   d_sum = (g - mean(g) - x * mean(g * x)) / deviation
//
// Each block is one strip of the column sums, and takes every gridDim.x-th group of rows.
#include "bert/norm_backward.h"
#include "common/launch.cuh"
#include "common/pack.cuh"
#include "common/reduce.cuh"

namespace jax_ops {
namespace {

constexpr int kPack = 8;  // elements to a load
constexpr int kWarps = 4, kThreads = 32 * kWarps;

template <class T, class Out>
struct Params {
  Weights<T> weight;
  const T* cotangent;
  Out* d_sum;
  float* strips;
  int64_t rows, width;
  float epsilon;
};

constexpr int ResidentBlocks(int packs, int element_bytes) { return packs * element_bytes <= 6 ? 3 : 2; }

// A warp to a row, which stays in registers, as do the warp's column sums.
template <class T, class Out, int kPacks, class Rows>
__global__ void __launch_bounds__(kThreads, ResidentBlocks(kPacks, sizeof(T)))
    GradientInRegisters(Params<T, Out> p, Rows rows) {
  constexpr int kColumns = kPacks * 32 * kPack;
  __shared__ alignas(16) float weights[kColumns], exchange[kWarps][kColumns];
  const int warp = threadIdx.x / 32, width = p.width;
  const auto column = [](int pack) -> int { return (pack * 32 + threadIdx.x % 32) * kPack; };
  for (int i = threadIdx.x; i < kColumns; i += kThreads) weights[i] = i < width ? p.weight[i] : 0;
  __syncthreads();

  float sums[kNormSums][kPacks][kPack] = {};
  for (int64_t row = blockIdx.x * kWarps + warp; row < p.rows; row += gridDim.x * kWarps) {
    const auto terms = rows(row);
    Pack<T, kPack> loaded[kPacks][Rows::kTerms] = {}, dy[kPacks] = {};
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (column(pack) >= width) continue;
      dy[pack] = LoadPack<kPack>(p.cotangent + row * width + column(pack));
#pragma unroll
      for (int term = 0; term < Rows::kTerms; ++term) {
        if (terms.valid) loaded[pack][term] = LoadPack<kPack>(terms.rows[term] + column(pack));
      }
    }
    const float origin = terms[0];

    float x[kPacks][kPack], weight[kPack], sum = 0;
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        x[pack][i] = loaded[pack][0][i];
#pragma unroll
        for (int term = 1; term < Rows::kTerms; ++term) x[pack][i] += loaded[pack][term][i];
        x[pack][i] -= origin;
        if (column(pack) < width) sum += x[pack][i];
      }
    }
    const float mean = Sum<32>(sum) / width;

    float squares = 0, shift = 0, stretch = 0;
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (column(pack) >= width) continue;
      Load(weight, weights + column(pack));
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const float centred = x[pack][i] -= mean, g = __fmul_rn(dy[pack][i], weight[i]);
        squares += centred * centred, shift += g, stretch += g * centred;
      }
    }
    const float scale = rsqrtf(Sum<32>(squares) / width + p.epsilon);
    shift = Sum<32>(shift) / width;
    stretch = Sum<32>(stretch) / width * scale;

#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (column(pack) >= width) continue;
      float gradient[kPack];
      Load(weight, weights + column(pack));
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const float normalised = x[pack][i] * scale;
        gradient[i] = scale * (__fmul_rn(dy[pack][i], weight[i]) - shift - normalised * stretch);
        sums[kDWeight][pack][i] += dy[pack][i] * normalised;
        sums[kDBias][pack][i] += dy[pack][i];
        sums[kDOffset][pack][i] += gradient[i];
      }
      Store(p.d_sum + row * width + column(pack), gradient);
    }
  }

#pragma unroll
  for (int which = 0; which < kNormSums; ++which) {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) Store(exchange[warp] + column(pack), sums[which][pack]);
    __syncthreads();
    for (int i = threadIdx.x; i < width; i += kThreads) {
      float sum = 0;
      for (const auto& of_warp : exchange) sum += of_warp[i];
      p.strips[(blockIdx.x * kNormSums + which) * width + i] = sum;
    }
    __syncthreads();
  }
}

// For rows that are unaligned or too wide: a block to a row, which it reads again from the cache.
template <class T, class Out, class Rows>
__global__ void __launch_bounds__(kThreads) GradientAnyWidth(Params<T, Out> p, Rows rows) {
  const auto for_columns = [&](auto body) {
#pragma unroll 1
    for (int64_t i = threadIdx.x; i < p.width; i += kThreads) body(i);
  };
  const auto mean_of = [&](auto term) {
    float sum = 0;
    for_columns([&](int64_t i) { sum += term(i); });
    return Sum<kThreads>(sum) / p.width;
  };
  float* strip = p.strips + blockIdx.x * kNormSums * p.width;
  for (int which = 0; which < kNormSums; ++which)
    for_columns([&](int64_t i) { strip[which * p.width + i] = 0; });

  for (int64_t row = blockIdx.x; row < p.rows; row += gridDim.x) {
    const auto terms = rows(row);
    const T* dy = p.cotangent + row * p.width;
    const float origin = terms[0], mean = mean_of([&](int64_t i) { return terms[i] - origin; });
    const auto centred = [&](int64_t i) { return terms[i] - origin - mean; };
    const auto g = [&](int64_t i) { return __fmul_rn(dy[i], p.weight[i]); };
    const float scale = rsqrtf(mean_of([&](int64_t i) { return centred(i) * centred(i); }) + p.epsilon);
    const float shift = mean_of(g), stretch = mean_of([&](int64_t i) { return g(i) * centred(i); }) * scale;
    for_columns([&](int64_t i) {
      const float normalised = centred(i) * scale, gradient = scale * (g(i) - shift - normalised * stretch);
      strip[kDWeight * p.width + i] += dy[i] * normalised;
      strip[kDBias * p.width + i] += dy[i];
      strip[kDOffset * p.width + i] += gradient;
      p.d_sum[row * p.width + i] = Out(gradient);
    });
  }
}

template <class T, class Out, int... kPackChoices, class Rows>
void Differentiate(const Cuda& cuda, const NormBackward& op, const Rows& rows,
                   std::span<const Tensor> terms) {
  const Params<T, Out> p{Weights<T>(op.weight), op.cotangent.as<T>(), op.d_sum.as<Out>(), op.sums.strips(),
                         op.d_sum.size(0, -1),  rows.width,           op.epsilon};
  const auto run = [&](auto kernel, int64_t most_blocks, int resident_blocks) {
    const int strips = op.sums.Strips(std::min<int64_t>(most_blocks, resident_blocks * cuda.multiprocessors));
    Launch(cuda, kernel, {strips, kThreads}, p, rows);
    op.sums.Finish(cuda, strips);
  };
  const auto in_registers = [&]<int kPacks> {
    run(GradientInRegisters<T, Out, kPacks, Rows>, CeilDiv(p.rows, kWarps),
        ResidentBlocks(kPacks, sizeof(T)));
  };
  const bool aligned = p.width % kPack == 0 && op.cotangent.aligned() && op.d_sum.aligned() &&
                       std::ranges::all_of(terms, [](const Tensor& term) { return term.aligned(); });
  if (!aligned || !DispatchAtLeast<kPackChoices...>(CeilDiv(p.width, 32 * kPack), in_registers)) {
    run(GradientAnyWidth<T, Out, Rows>, p.rows, 8);
  }
}

}  // namespace

void Run(const Cuda& cuda, const AddNormBackward& op) {
  const Tensor terms[] = {op.input, op.residual};
  DispatchFloat(op.input, [&]<class T> {
    Differentiate<T, T, 3, 4>(cuda, op.norm, AddNormRows<T>(op.input, op.residual), terms);
  });
}

void Run(const Cuda& cuda, const EmbeddingBackward& op) {
  DispatchFloat(op.tables[0], [&]<class T> {
    Differentiate<T, float, 4>(cuda, op.norm, EmbeddingRows<T>(op.tables, op.ids), op.tables);
  });
}

}  // namespace jax_ops
