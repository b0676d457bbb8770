// A linear layer on the CPU. Each row of a block is finished while it is still in the L1 cache.
#include "gemm/block_simd.h"
#include "norm/row_simd.h"

// max(x, 0) - |x| P(-|x|), with P the normal distribution function. The polynomial is a minimax fit of log P
// that keeps the error of the result under 3e-8, and the negative tail to three digits.
SIMD_INLINE Floats Gelu(Floats x) {
  const Floats size = Min(Abs(x), Splat(14));
  const Floats log_tail = Polynomial(size, -0.693147122f, -0.797888224f, -0.318274253f, -0.0364630753f,
                                     0.00500134424f, -1.66394067e-4f, -1.07799984e-4f, 2.68152752e-5f,
                                     -3.01857903e-6f, 1.70278491e-7f, -3.84161874e-9f);
  return Max(Floats{}, x) - size * Exp(log_tail);
}

SIMD_INLINE Floats GeluTanh(Floats x) {
  const Floats odds = Exp(-Abs(x * (1.59576912f + 0.0713548163f * x * x)));
  return x * (x < 0 ? odds : 1) / (1 + odds);
}

SIMD_INLINE Floats Silu(Floats x) {
  const Floats odds = Exp(-Abs(x));
  return x * (x < 0 ? odds : 1) / (1 + odds);
}

[[gnu::noinline]] inline void Activate(Activation activation, float* sums, int64_t count) {
  const auto each = [&](auto function) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; i += kLanes) Store(sums + i, function(Load(sums + i)));
  };
  if (activation == Activation::kRelu) each([](Floats x) { return Max(Floats{}, x); });
  if (activation == Activation::kGelu) each([](Floats x) { return Gelu(x); });
  if (activation == Activation::kGeluTanh) each([](Floats x) { return GeluTanh(x); });
  if (activation == Activation::kSilu) each([](Floats x) { return Silu(x); });
}

// The weight's rows for one block: one part, or the gates and then the values.
template <class T>
struct WeightParts {
  const T* first;
  int count;
  int64_t rows, stride;  // of one part; from one part to the next

  const T* operator[](int part) const { return first + part * stride; }
  // Where a part lies in a row of sums.
  int64_t Start(int part) const { return part * CeilDiv(rows, kPanel) * kPanel; }
  int64_t sum_count() const { return Start(count - 1) + rows; }
};

// With so few rows, packing the weights would cost more than the product: each sum is a plain dot product.
template <class T, class Finish>
void MultiplyFewRows(const T* input, WeightParts<T> parts, int64_t depth, BlockGrid::Block block,
                     Finish finish) {
  constexpr int kAtOnce = 4;
  const int64_t input_stride = WholeVectors(depth), sum_stride = WholeVectors(parts.sum_count());
  const Scratch inputs(block.rows * input_stride), sums(block.rows * sum_stride);
  std::fill_n(+sums, block.rows * sum_stride, 0.f);
  for (int row = 0; row < block.rows; ++row) Widen(input + row * depth, depth, inputs + row * input_stride);
  for (int part = 0; part < parts.count; ++part) {
    for (int64_t column = 0; column < block.columns; column += kAtOnce) {
      const T* weights[kAtOnce];
      for (int i = 0; i < kAtOnce; ++i)
        weights[i] = parts[part] + std::min(column + i, block.columns - 1) * depth;
      for (int row = 0; row < block.rows; ++row) {
        Floats dots[kAtOnce] = {};
        const auto add = [&](int64_t d, int64_t count) {
#pragma GCC unroll 4
          for (int i = 0; i < kAtOnce; ++i)
            dots[i] += Load(inputs + row * input_stride + d) * Load(weights[i] + d, count);
        };
        for (int64_t d = 0; d + kLanes <= depth; d += kLanes) add(d, kLanes);
        if (depth % kLanes) add(depth - depth % kLanes, depth % kLanes);
        for (int i = 0; i < kAtOnce; ++i)
          sums[row * sum_stride + parts.Start(part) + column + i] = Sum(dots[i]);
      }
    }
  }
  for (int row = 0; row < block.rows; ++row) finish(row, sums + row * sum_stride);
}

template <class T>
[[gnu::noinline]] void AddTo(float* sums, const T* terms, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) Store(sums + i, Load(sums + i) + Load(terms + i, count - i));
}

inline void MultiplyBy(float* sums, const float* factors, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) Store(sums + i, Load(sums + i) * Load(factors + i));
}

// If `unrounded` is set, the result goes there as floats.
template <class T>
void LinearBlock(const Linear& op, BlockGrid::Block block, float* unrounded) {
  const int64_t depth = op.weight.dim(1), width = op.out.dim(-1), count = block.columns;
  const WeightParts<T> parts{op.weight.as<T>() + block.column * depth, op.gated ? 2 : 1, count,
                             width * depth};
  const auto finish = [&](int64_t row, float* sums) {
    const int64_t at = (block.row + row) * width + block.column;
    for (int part = 0; part < parts.count; ++part) {
      float* own = sums + parts.Start(part);
      const int64_t column = part * width + block.column;
      if (op.bias) AddTo(own, op.bias.as<T>() + column, count);
      if (op.pre_activation)
        Narrow(own, count, op.pre_activation.as<T>() + (block.row + row) * parts.count * width + column);
    }
    Activate(op.activation, sums, count);
    if (op.gated) MultiplyBy(sums, sums + parts.Start(1), count);
    if (op.residual) AddTo(sums, op.residual.as<T>() + at, count);
    unrounded ? Narrow(sums, count, unrounded + at) : Narrow(sums, count, op.out.as<T>() + at);
  };
  const T* input = op.input.as<T>() + block.row * depth;
  if (block.rows < BlockProduct::kRows) return MultiplyFewRows(input, parts, depth, block, finish);
  BlockProduct product(depth, parts.sum_count());
  for (int part = 0; part < parts.count; ++part) product.PackRows(parts[part], parts.Start(part), count);
  product.Multiply(input, block.rows, finish);
}

void ApplyLinear(const Cpu& cpu, const Linear& op) {
  const int64_t rows = op.out.size(0, -1), width = op.out.dim(-1), depth = op.weight.dim(1);
  const bool is_float = op.out.type == Type::kFloat32;
  const Scratch wide(op.norm_weight && !is_float ? rows * width : 0);
  float* unrounded = !op.norm_weight ? nullptr : is_float ? op.out.as<float>() : wide;

  const int64_t worthwhile_blocks = 1 + (rows + 8) * op.weight.size() / (1 << 20);
  const BlockGrid grid(rows, width, depth, std::min<int64_t>(4 * cpu.threads(), worthwhile_blocks),
                       op.gated ? 2 : 1);
  cpu.ParallelFor(grid.size(), 1, [&](int64_t block, int64_t) {
    DispatchFloat(op.out, [&]<class T> { LinearBlock<T>(op, grid[block], unrounded); });
  });
  if (!op.norm_weight) return;

  const RowNorm normalize({op.norm_weight, op.norm_bias, op.out, op.epsilon});
  cpu.ParallelFor(rows, Cpu::Grain(width), [&](int64_t begin, int64_t end) {
    DispatchFloat(op.out, [&]<class T> {
      for (int64_t row = begin; row < end; ++row)
        normalize(unrounded + row * width, op.out.as<T>() + row * width);
    });
  });
}
