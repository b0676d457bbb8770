// The norm of a sum of rows, in one pass over memory: a row stays in registers between its statistics.
//
// A layer norm takes values relative to the row's first one before the mean is formed. That keeps the digits
// of a row with a large common offset, and makes a constant row exactly zero whatever the width.
#include "common/float8.cuh"
#include "common/launch.cuh"
#include "common/reduce.cuh"
#include "norm/dropout.cuh"

namespace jax_ops {
namespace {

constexpr int kPack = 8;  // elements to a load
constexpr int kThreads = 128;

template <class T>
struct Params {
  Weights<T> weight, bias;
  T *out, *sum;
  int64_t rows, width;
  float epsilon;
  bool centred;
  Float8* narrow;
  float gain;
};

// Rows that take more than a warp have a block each.
constexpr int BlockThreads(int lanes) { return lanes > 32 ? lanes : kThreads; }

// kLanes threads share a row, and each makes up to kPacks loads of every term.
template <class T, int kLanes, int kPacks, bool kNarrow, class Rows>
__global__ void __launch_bounds__(BlockThreads(kLanes)) NormInRegisters(Params<T> p, Rows rows) {
  AdmitSuccessor();
  const int64_t row = GlobalThread() / kLanes;
  const int first = threadIdx.x % kLanes * kPack, width = p.width;
  const auto column = [=](int pack) { return first + pack * kLanes * kPack; };

  // Where registers allow, the weights load first: later they would queue behind other warps' rows.
  const bool has_out = !kNarrow || p.out;
  const bool weights_first =
      has_out && kPacks == 3 && sizeof(T) == 2 && !p.weight.is_float && !p.bias.is_float;
  Pack<T, kPack> weights[kPacks], biases[kPacks] = {};
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    if (!weights_first || column(pack) >= width) break;
    weights[pack] = LoadPack<kPack>(static_cast<const T*>(p.weight.data) + column(pack));
    if (p.bias) biases[pack] = LoadPack<kPack>(static_cast<const T*>(p.bias.data) + column(pack));
  }

  AwaitPredecessor();
  const auto terms = rows(min(row, p.rows - 1));  // lanes past the last row still take part in shuffles
  Pack<T, kPack> loaded[kPacks][Rows::kTerms] = {};
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
#pragma unroll
    for (int term = 0; term < Rows::kTerms; ++term) {
      if (term < terms.count && column(pack) < width)
        loaded[pack][term] = LoadPack<kPack>(terms.rows[term] + column(pack));
    }
  }
  if (terms.mask.drops) {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) Drop(loaded[pack][0], terms.mask, column(pack));
  }
  const auto summed = [&](int pack, int i) {
    float value = loaded[pack][0][i] * terms.mask.hash.boost;
#pragma unroll
    for (int term = 1; term < Rows::kTerms; ++term) value += loaded[pack][term][i];
    return value;
  };
  float origin = terms.count ? 0 : NAN;
  if (p.centred) origin += kLanes > 32 ? terms[0] : __shfl_sync(~0u, summed(0, 0), 0, std::min(kLanes, 32));

  float values[kPacks][kPack], sum = 0, squares = 0;
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    if (column(pack) >= width) break;
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[pack][i] = summed(pack, i);
    if (p.sum && row < p.rows) Store(p.sum + row * width + column(pack), values[pack]);
#pragma unroll
    for (float& value : values[pack]) sum += value -= origin;
  }
  const float mean = p.centred ? Sum<kLanes>(sum) / width : 0;
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    if (column(pack) >= width) break;
#pragma unroll
    for (float& value : values[pack]) value -= mean, squares += value * value;
  }
  const float scale = rsqrtf(Sum<kLanes>(squares) / width + p.epsilon);

#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    if (row >= p.rows || column(pack) >= width) break;
    if constexpr (kNarrow) {
      float gained[kPack];
#pragma unroll
      for (int i = 0; i < kPack; ++i) gained[i] = values[pack][i] * (scale * p.gain);
      StoreEight(p.narrow + row * width + column(pack), gained);
    }
    if (!has_out) continue;
    float weight[kPack], bias[kPack] = {};
    if (weights_first) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) weight[i] = weights[pack][i], bias[i] = biases[pack][i];
    } else {
      Load(weight, p.weight, column(pack));
      if (p.bias) Load(bias, p.bias, column(pack));
    }
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[pack][i] = values[pack][i] * scale * weight[i] + bias[i];
    Store(p.out + row * width + column(pack), values[pack]);
  }
}

// For rows that are unaligned or too wide: a block to a row, which it reads again from the cache.
template <class T, class Rows>
__global__ void __launch_bounds__(kThreads) NormAnyWidth(Params<T> p, Rows rows) {
  AwaitPredecessor();
  const auto terms = rows(blockIdx.x);
  const float origin = p.centred ? terms[0] : 0;
  float sum = 0, squares = 0;
  for (int64_t i = threadIdx.x; p.centred && i < p.width; i += kThreads) sum += terms[i] - origin;
  const float mean = Sum<kThreads>(sum) / p.width;
  const auto centred = [&](int64_t i) { return terms[i] - origin - mean; };
  for (int64_t i = threadIdx.x; i < p.width; i += kThreads) squares += centred(i) * centred(i);
  const float scale = rsqrtf(Sum<kThreads>(squares) / p.width + p.epsilon);
  for (int64_t i = threadIdx.x; i < p.width; i += kThreads) {
    const int64_t at = blockIdx.x * p.width + i;
    if (p.sum) p.sum[at] = T(terms[i]);
    if (p.narrow) p.narrow[at].bits = NarrowPair(centred(i) * (scale * p.gain), 0);
    if (p.out) p.out[at] = T(centred(i) * scale * p.weight[i] + (p.bias ? p.bias[i] : 0));
  }
}

template <class T, bool kNarrow, int... kWidths, class Rows>
void Normalize(const Cuda& cuda, const Norm& norm, const Rows& rows, std::span<const Tensor> terms) {
  const Tensor& result = kNarrow ? norm.narrow : norm.out;
  const Params<T> p{.weight = Weights<T>(norm.weight),
                    .bias = Weights<T>(norm.bias),
                    .out = norm.out.as<T>(),
                    .sum = norm.sum.as<T>(),
                    .rows = result.size(0, -1),
                    .width = result.dim(-1),
                    .epsilon = norm.epsilon,
                    .centred = norm.kind == NormKind::kLayer,
                    .narrow = norm.narrow.as<Float8>(),
                    .gain = Float8Gain(result.dim(-1))};
  const bool aligned = p.width % kPack == 0 && norm.weight.aligned() && norm.bias.aligned() &&
                       norm.out.aligned() && norm.sum.aligned() && norm.narrow.aligned() &&
                       std::ranges::all_of(terms, [](const Tensor& term) { return term.aligned(); });
  const auto in_registers = [&]<int kWidth> {
    constexpr int kPacks = kWidth % 3 == 0 ? 3 : 4, kLanes = kWidth / kPack / kPacks;
    constexpr int kBlock = BlockThreads(kLanes);
    Launch(cuda, NormInRegisters<T, kLanes, kPacks, kNarrow, Rows>,
           {CeilDiv(p.rows * kLanes, kBlock), kBlock}, p, rows);
  };
  if (!aligned || !DispatchAtLeast<kWidths...>(p.width, in_registers)) {
    Launch(cuda, NormAnyWidth<T, Rows>, {p.rows, kThreads}, p, rows);
  }
}

}  // namespace

void Run(const Cuda& cuda, const AddNorm& op) {
  const Tensor terms[] = {op.input, op.residual};
  if (op.norm.narrow) {
    return DispatchHalf(op.input, [&]<class T> {
      const AddNormRows<T> rows(op.input, op.residual, op.dropout);
      Normalize<T, true, 384, 768, 1024, 2048, 4096, 8192>(cuda, op.norm, rows, terms);
    });
  }
  DispatchFloat(op.input, [&]<class T> {
    const AddNormRows<T> rows(op.input, op.residual, op.dropout);
    Normalize<T, false, 128, 384, 768, 1024, 2048, 4096, 8192, 16384>(cuda, op.norm, rows, terms);
  });
}

void Run(const Cuda& cuda, const Embedding& op) {
  DispatchFloat(op.norm.out, [&]<class T> {
    Normalize<T, false, 384, 768, 1024, 4096, 16384>(cuda, op.norm, EmbeddingRows<T>(op.tables, op.ids),
                                                     op.tables);
  });
}

}  // namespace jax_ops
