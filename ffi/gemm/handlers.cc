#include "common/handler.h"
#include "gemm/bias_activation.h"
#include "gemm/linear.h"
#include "gemm/step_linear.h"

namespace jax_ops {
namespace {

#if JAX_OPS_CUDA
// The CPU has no use for this pass: its GEMM takes every shape, with the activation fused.
void AddAndActivate(const Cuda& cuda, const Call& call) {
  const auto [input, bias] = call.operands<2>();
  const std::string_view name = call.text("activation");
  Run(cuda, BiasActivation{input, bias, call.result(), ActivationNamed(name), IsGated(name)});
}

void AddAndNorm(const Cuda& cuda, const Call& call) {
  const auto [input, weight, bias, residual, norm_weight, norm_bias] = call.operands<6>();
  const auto [sum, out] = call.results<2>();
  Run(cuda, Linear{.input = input,
                   .weight = weight,
                   .bias = bias,
                   .out = out,
                   .residual = residual,
                   .norm_weight = norm_weight,
                   .norm_bias = norm_bias,
                   .epsilon = call.real("epsilon"),
                   .norm_kind = NormKindNamed(call.text("kind")),
                   .sum = sum});
}

[[maybe_unused]] const bool added =
    Register<Cuda, AddAndActivate>("bias_activation") && Register<Cuda, AddAndNorm>("linear_add_and_norm");
#endif

Linear ActivatedLinear(const Call& call, const Tensor& out, const Tensor& pre_activation) {
  const auto [input, weight, bias] = call.operands<3>();
  const std::string_view name = call.text("activation");
  return {.input = input,
          .weight = weight,
          .bias = bias,
          .out = out,
          .activation = ActivationNamed(name),
          .pre_activation = pre_activation,
          .gated = IsGated(name)};
}

}  // namespace

JAX_OPS_HANDLER(linear) { Run(device, ActivatedLinear(call, call.result(), {})); }

JAX_OPS_HANDLER(linear_with_pre_activation) {
  const auto [out, pre_activation] = call.results<2>();
  Run(device, ActivatedLinear(call, out, pre_activation));
}

JAX_OPS_HANDLER(bert_linear_residual) {
  const auto [input, weight, bias, residual] = call.operands<4>();
  Run(device,
      Linear{.input = input, .weight = weight, .bias = bias, .out = call.result(), .residual = residual});
}

JAX_OPS_HANDLER(linear_add_norm) {
  const auto [input, weight, bias, residual, norm_weight, norm_bias] = call.operands<6>();
  Run(device, Linear{.input = input,
                     .weight = weight,
                     .bias = bias,
                     .out = call.result(),
                     .residual = residual,
                     .norm_weight = norm_weight,
                     .norm_bias = norm_bias,
                     .epsilon = call.real("epsilon")});
}

JAX_OPS_HANDLER(step_linear) {
  const auto [input, weight, bias, norm_weight, norm_bias, residual] = call.operands<6>();
  const std::string_view activation = call.text("activation");
  StepLinear op{.input = input,
                .weight = weight,
                .bias = bias,
                .norm_weight = norm_weight,
                .norm_bias = norm_bias,
                .epsilon = call.real("epsilon"),
                .residual = residual,
                .out = call.result(),
                .activation = ActivationNamed(activation),
                .gated = IsGated(activation)};
  if (norm_weight) op.norm_kind = NormKindNamed(call.text("norm"));
  Run(device, op);
}

}  // namespace jax_ops
