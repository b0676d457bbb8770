#include "common/launch.cuh"
#include "gemm/activation.cuh"
#include "gemm/bias_activation.h"

namespace jax_ops {
namespace {

constexpr int kThreads = 256;

template <class T, int kPack>
__global__ void __launch_bounds__(kThreads)
    AddAndActivate(const T* input, const T* bias, T* out, int64_t size, int64_t width,
                   Activation activation) {
  const int64_t at = GlobalThread() * kPack;
  if (at >= size) return;
  float values[kPack], shift[kPack] = {};
  Load(values, input + at);
  if (bias) Load(shift, bias + at % width);
  WithActivation<T>(activation, [&](auto activate) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] = activate(values[i] + shift[i]);
  });
  Store(out + at, values);
}

// `size` and `width` are the result's. An input row holds `width` gates, and then as many values.
template <class T, int kPack>
__global__ void __launch_bounds__(kThreads)
    AddAndGate(const T* input, const T* bias, T* out, int64_t size, int64_t width, Activation activation) {
  const int64_t at = GlobalThread() * kPack;
  if (at >= size) return;
  const int64_t column = at % width, row_start = 2 * (at - column);
  float gates[kPack], values[kPack], gate_shift[kPack] = {}, value_shift[kPack] = {};
  Load(gates, input + row_start + column);
  Load(values, input + row_start + width + column);
  if (bias) {
    Load(gate_shift, bias + column);
    Load(value_shift, bias + width + column);
  }
  WithActivation<T>(activation, [&](auto activate) {
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      values[i] = activate(gates[i] + gate_shift[i]) * (values[i] + value_shift[i]);
  });
  Store(out + at, values);
}

}  // namespace

void Run(const Cuda& cuda, const BiasActivation& op) {
  Require(op.activation != Activation::kNone, "there is no activation");
  const int64_t size = op.out.size(), width = op.out.dim(-1);
  const bool aligned = width % 8 == 0 && op.input.aligned() && op.bias.aligned() && op.out.aligned();
  DispatchFloat(op.input, [&]<class T> {
    const auto plain = aligned ? AddAndActivate<T, 8> : AddAndActivate<T, 1>;
    const auto gated = aligned ? AddAndGate<T, 8> : AddAndGate<T, 1>;
    Launch(cuda, op.gated ? gated : plain, {CeilDiv(size, (aligned ? 8 : 1) * kThreads), kThreads},
           op.input.as<T>(), op.bias.as<T>(), op.out.as<T>(), size, width, op.activation);
  });
}

}  // namespace jax_ops
