// A norm's gradient in one pass over memory. With x the normalised row and g = cotangent * weight,
//
//   d_sum = (g - mean(g) - x * mean(g * x)) / deviation
//
// An RMS norm has no mean(g). Each block is one strip of the column sums, and takes every gridDim.x-th group
// of rows.
#include "common/launch.cuh"
#include "common/reduce.cuh"
#include "norm/backward.h"
#include "norm/dropout.cuh"

namespace jax_ops {
namespace {

constexpr int kPack = 8;  // elements to a load
constexpr int kThreads = 128;

template <class T, class Out>
struct Params {
  Weights<T> weight;
  const T *cotangent, *sum_cotangent;
  Out* d_sum;
  T* d_dropped;
  float* strips;
  int64_t rows, width;
  float epsilon;
  bool centred, has_offset;
};

// kLanes threads share a row, and each holds up to kPacks loads of it. With kOffset the registers go to a
// third column sum and to dropout, and without it to the other options of NormBackward.
template <int kLaneCount, int kPackCount, bool kHasOffset>
struct Layout {
  static constexpr int kLanes = kLaneCount, kPacks = kPackCount, kColumns = kLanes * kPacks * kPack;
  static constexpr bool kOffset = kHasOffset;
  static constexpr int kSums = kOffset ? 3 : 2;
  // Rows that take more than a warp have a block each.
  static constexpr int kBlock = kLanes > 32 ? kLanes : kThreads;
  static constexpr int kRows = kBlock / kLanes;  // that a block works on at once

  static constexpr int ResidentBlocks(int element_bytes) {
    const int threads = kPacks * element_bytes <= 6 ? 384 : 256;
    return std::max(1, threads / kBlock);
  }
};

__device__ inline void PrefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A row stays in registers, as do the column sums of the threads that share it.
template <class T, class Out, class L, class Rows>
__global__ void __launch_bounds__(L::kBlock, L::ResidentBlocks(sizeof(T)))
    GradientInRegisters(Params<T, Out> p, Rows rows) {
  constexpr int kLanes = L::kLanes, kPacks = L::kPacks;
  __shared__ alignas(16) float weights[L::kColumns];
  const int group = threadIdx.x / kLanes, width = p.width;
  const bool centred = L::kOffset || p.centred, has_sum_cotangent = !L::kOffset && p.sum_cotangent;
  const auto column = [](int pack) -> int { return (pack * kLanes + threadIdx.x % kLanes) * kPack; };
  for (int i = threadIdx.x; i < L::kColumns; i += L::kBlock) weights[i] = i < width ? p.weight[i] : 0;
  __syncthreads();

  // Lanes past the last row repeat it while their warp has a real one, because they take part in its
  // shuffles.
  const int rows_before_in_warp = threadIdx.x % 32 / kLanes;
  const int64_t step = gridDim.x * L::kRows;
  float sums[L::kSums][kPacks][kPack] = {};
  for (int64_t own = blockIdx.x * L::kRows + group; own - rows_before_in_warp < p.rows; own += step) {
    const bool is_real = kLanes >= 32 || own < p.rows;
    const int64_t row = is_real ? own : p.rows - 1;
    const auto terms = rows(row);
    Pack<T, kPack> loaded[kPacks][Rows::kTerms] = {}, dy[kPacks] = {}, d_direct[kPacks] = {};
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (column(pack) >= width) continue;
      const int64_t at = row * width + column(pack);
      dy[pack] = LoadPack<kPack>(p.cotangent + at);
      if (has_sum_cotangent) d_direct[pack] = LoadPack<kPack>(p.sum_cotangent + at);
#pragma unroll
      for (int term = 0; term < Rows::kTerms; ++term) {
        if (term < terms.count) loaded[pack][term] = LoadPack<kPack>(terms.rows[term] + column(pack));
      }
    }
    // So few wide rows fit a multiprocessor that memory would idle during their reductions.
    if (kLanes > 32 && row + step < p.rows) {
      const auto next = rows(row + step);
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        if (column(pack) >= width) continue;
        const int64_t at = (row + step) * width + column(pack);
        PrefetchToL2(p.cotangent + at);
        if (has_sum_cotangent) PrefetchToL2(p.sum_cotangent + at);
#pragma unroll
        for (int term = 0; term < Rows::kTerms; ++term) {
          if (term < next.count) PrefetchToL2(next.rows[term] + column(pack));
        }
      }
    }
    const float origin = centred ? terms[0] : 0;
    const bool drops = L::kOffset && terms.mask.drops;
    const float boost = L::kOffset ? terms.mask.hash.boost : 1;
    uint32_t kept = drops ? 0 : ~0u;  // a bit for each of this thread's elements
    if (drops) {
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack)
        kept |= Drop(loaded[pack][0], terms.mask, column(pack)) << pack * kPack;
    }

    float x[kPacks][kPack], weight[kPack], sum = 0;
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        x[pack][i] = loaded[pack][0][i] * boost;
#pragma unroll
        for (int term = 1; term < Rows::kTerms; ++term) x[pack][i] += loaded[pack][term][i];
        x[pack][i] -= origin;
        if (column(pack) < width) sum += x[pack][i];
      }
    }
    const float mean = centred ? Sum<kLanes>(sum) / width : 0;

    float squares = 0, shift = 0, stretch = 0;
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (column(pack) >= width) continue;
      Load(weight, weights + column(pack));
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const float deviation = x[pack][i] -= mean, g = __fmul_rn(dy[pack][i], weight[i]);
        squares += deviation * deviation, shift += g, stretch += g * deviation;
      }
    }
    const float scale = rsqrtf(Sum<kLanes>(squares) / width + p.epsilon);
    shift = centred ? Sum<kLanes>(shift) / width : 0;
    stretch = Sum<kLanes>(stretch) / width * scale;

#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (!is_real || column(pack) >= width) continue;
      float gradient[kPack];
      Load(weight, weights + column(pack));
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const float normalised = x[pack][i] * scale;
        gradient[i] = scale * (__fmul_rn(dy[pack][i], weight[i]) - shift - normalised * stretch);
        sums[kDWeight][pack][i] += dy[pack][i] * normalised;
        sums[kDBias][pack][i] += dy[pack][i];
        if constexpr (!L::kOffset) gradient[i] += d_direct[pack][i];
      }
      Store(p.d_sum + row * width + column(pack), gradient);
      if constexpr (L::kOffset) {
#pragma unroll
        for (int i = 0; i < kPack; ++i) {
          gradient[i] = kept >> (pack * kPack + i) & 1 ? gradient[i] * boost : 0;
          sums[kDOffset][pack][i] += gradient[i];
        }
        if (drops) Store(p.d_dropped + row * width + column(pack), gradient);
      }
    }
  }

#pragma unroll
  for (int which = 0; which < L::kSums; ++which) {
    float* strip = p.strips + (blockIdx.x * L::kSums + which) * width;
    if constexpr (L::kRows == 1) {
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        if (column(pack) < width) Store(strip + column(pack), sums[which][pack]);
      }
    } else {
      __shared__ alignas(16) float exchange[L::kRows][L::kColumns];
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) Store(exchange[group] + column(pack), sums[which][pack]);
      __syncthreads();
      for (int i = threadIdx.x; i < width; i += L::kBlock) {
        float sum = 0;
        for (const auto& of_group : exchange) sum += of_group[i];
        strip[i] = sum;
      }
      __syncthreads();
    }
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
  const int sum_count = p.has_offset ? 3 : 2;
  float* strip = p.strips + blockIdx.x * sum_count * p.width;
  for (int which = 0; which < sum_count; ++which)
    for_columns([&](int64_t i) { strip[which * p.width + i] = 0; });

  for (int64_t row = blockIdx.x; row < p.rows; row += gridDim.x) {
    const auto terms = rows(row);
    const T* dy = p.cotangent + row * p.width;
    const float origin = p.centred ? terms[0] : 0;
    const float mean = p.centred ? mean_of([&](int64_t i) { return terms[i] - origin; }) : 0;
    const auto centred = [&](int64_t i) { return terms[i] - origin - mean; };
    const auto g = [&](int64_t i) { return __fmul_rn(dy[i], p.weight[i]); };
    const float scale = rsqrtf(mean_of([&](int64_t i) { return centred(i) * centred(i); }) + p.epsilon);
    const float shift = p.centred ? mean_of(g) : 0;
    const float stretch = mean_of([&](int64_t i) { return g(i) * centred(i); }) * scale;
    for_columns([&](int64_t i) {
      const float normalised = centred(i) * scale, gradient = scale * (g(i) - shift - normalised * stretch);
      strip[kDWeight * p.width + i] += dy[i] * normalised;
      strip[kDBias * p.width + i] += dy[i];
      const int64_t at = row * p.width + i;
      if (p.has_offset) strip[kDOffset * p.width + i] += terms.mask(gradient, i);
      if (p.d_dropped) p.d_dropped[at] = T(terms.mask(gradient, i));
      p.d_sum[at] = Out(p.sum_cotangent ? gradient + p.sum_cotangent[at] : gradient);
    });
  }
}

// Takes the first of kWidths that holds a row.
template <class T, class Out, bool kOffset, int... kWidths, class Rows>
void Differentiate(const Cuda& cuda, const NormBackward& op, const Rows& rows,
                   std::span<const Tensor> terms) {
  const Params<T, Out> p{.weight = Weights<T>(op.weight),
                         .cotangent = op.cotangent.as<T>(),
                         .sum_cotangent = op.sum_cotangent.as<T>(),
                         .d_sum = op.d_sum.as<Out>(),
                         .d_dropped = op.d_dropped.as<T>(),
                         .strips = op.sums.strips(),
                         .rows = op.d_sum.size(0, -1),
                         .width = rows.width,
                         .epsilon = op.epsilon,
                         .centred = op.kind == NormKind::kLayer,
                         .has_offset = kOffset};
  const auto run = [&](auto kernel, int threads, int64_t most_blocks, int resident_blocks) {
    const int strips = op.sums.Strips(std::min<int64_t>(most_blocks, resident_blocks * cuda.multiprocessors));
    Launch(cuda, kernel, {strips, threads}, p, rows);
    op.sums.Finish(cuda, strips);
  };
  const auto in_registers = [&]<int kWidth> {
    constexpr int kPacks = kWidth % 3 == 0 ? 3 : 4;
    using L = Layout<kWidth / kPack / kPacks, kPacks, kOffset>;
    run(GradientInRegisters<T, Out, L, Rows>, L::kBlock, CeilDiv(p.rows, L::kRows),
        L::ResidentBlocks(sizeof(T)));
  };
  const bool aligned = p.width % kPack == 0 && op.cotangent.aligned() && op.sum_cotangent.aligned() &&
                       op.d_sum.aligned() && op.d_dropped.aligned() && op.sums.partials.aligned() &&
                       std::ranges::all_of(terms, [](const Tensor& term) { return term.aligned(); });
  if (!aligned || !DispatchAtLeast<kWidths...>(p.width, in_registers)) {
    run(GradientAnyWidth<T, Out, Rows>, kThreads, p.rows, 8);
  }
}

}  // namespace

void Run(const Cuda& cuda, const AddNormBackward& op) {
  const Tensor terms[] = {op.input, op.residual};
  DispatchFloat(op.input, [&]<class T> {
    const AddNormRows<T> rows(op.input, op.residual, op.dropout);
    if (op.norm.has_offset()) {
      Differentiate<T, T, true, 384, 768, 1024>(cuda, op.norm, rows, terms);
    } else {
      Differentiate<T, T, false, 128, 384, 768, 1024, 2048, 4096, 8192>(cuda, op.norm, rows, terms);
    }
  });
}

void Run(const Cuda& cuda, const EmbeddingBackward& op) {
  DispatchFloat(op.tables[0], [&]<class T> {
    Differentiate<T, float, true, 1024>(cuda, op.norm, EmbeddingRows<T>(op.tables, op.ids), op.tables);
  });
}

}  // namespace jax_ops
