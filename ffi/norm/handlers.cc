#include "common/handler.h"
#include "norm/backward.h"

namespace jax_ops {

// With a residual, the sum is a second result.
JAX_OPS_HANDLER(norm) {
  const auto [input, residual, weight, bias] = call.operands<4>();
  const Norm options{.weight = weight,
                     .bias = bias,
                     .out = call.result_list.at(0),
                     .epsilon = call.real("epsilon"),
                     .kind = NormKindNamed(call.text("kind")),
                     .sum = residual ? call.result_list.at(1) : Tensor{}};
  Run(device, AddNorm{input, residual, options});
}

#if JAX_OPS_CUDA
// The first result is the norm if there is a weight, and otherwise the sum.
static void NormToFloat8(const Cuda& cuda, const Call& call) {
  const auto [input, residual, weight, bias] = call.operands<4>();
  const auto [wide, narrow] = call.results<2>();
  const Norm options{.weight = weight,
                     .bias = bias,
                     .out = weight ? wide : Tensor{},
                     .epsilon = call.real("epsilon"),
                     .kind = NormKindNamed(call.text("kind")),
                     .sum = weight ? Tensor{} : wide,
                     .narrow = narrow};
  Run(cuda, AddNorm{input, residual, options});
}
[[maybe_unused]] const bool float8_added = Register<Cuda, NormToFloat8>("float8_norm");
#endif

JAX_OPS_HANDLER(norm_backward) {
  const auto [input, residual, weight, cotangent, sum_cotangent] = call.operands<5>();
  const auto [d_sum, sums] = call.results<2>();
  const NormBackward options{.weight = weight,
                             .cotangent = cotangent,
                             .d_sum = d_sum,
                             .sums = {sums, call.workspace},
                             .epsilon = call.real("epsilon"),
                             .kind = NormKindNamed(call.text("kind")),
                             .sum_cotangent = sum_cotangent};
  Run(device, AddNormBackward{input, residual, options});
}

JAX_OPS_HANDLER(bert_add_norm) {
  const auto [input, residual, weight, bias] = call.operands<4>();
  Run(device, AddNorm{input, residual, {weight, bias, call.result(), call.real("epsilon")}});
}

JAX_OPS_HANDLER(bert_add_norm_backward) {
  const auto [input, residual, weight, cotangent] = call.operands<4>();
  const auto [d_sum, sums] = call.results<2>();
  const NormBackward norm{weight, cotangent, d_sum, {sums, call.workspace}, call.real("epsilon")};
  Run(device, AddNormBackward{input, residual, norm});
}

JAX_OPS_HANDLER(dropout_add_norm) {
  const auto [input, residual, weight, bias, row_seeds] = call.operands<5>();
  const Norm norm{weight, bias, call.result(), call.real("epsilon")};
  Run(device, AddNorm{input, residual, norm, {row_seeds, call.precise("rate")}});
}

JAX_OPS_HANDLER(dropout_add_norm_backward) {
  const auto [input, residual, weight, row_seeds, cotangent] = call.operands<5>();
  const auto [d_input, d_residual, sums] = call.results<3>();
  const NormBackward norm{.weight = weight,
                          .cotangent = cotangent,
                          .d_sum = d_residual,
                          .sums = {sums, call.workspace},
                          .epsilon = call.real("epsilon"),
                          .d_dropped = d_input};
  Run(device, AddNormBackward{input, residual, norm, {row_seeds, call.precise("rate")}});
}

}  // namespace jax_ops
