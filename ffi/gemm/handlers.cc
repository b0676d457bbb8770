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

// In a chain there may be a seventh operand: the weight of the next such call.
JAX_OPS_HANDLER(step_linear) {
  const std::vector<Tensor>& operands = call.operand_list;
  Require(operands.size() == 6 || operands.size() == 7, "the call has the wrong number of buffers");
  const std::string_view activation = call.text("activation");
  StepLinear op{.input = operands[0],
                .weight = operands[1],
                .bias = operands[2],
                .norm_weight = operands[3],
                .norm_bias = operands[4],
                .residual = operands[5],
                .out = call.result(),
                .epsilon = call.real("epsilon"),
                .activation = ActivationNamed(activation),
                .gated = IsGated(activation),
                .upcoming = operands.size() == 7 ? operands[6] : Tensor{}};
  if (op.norm_weight) op.norm_kind = NormKindNamed(call.text("norm"));
  Run(device, op);
}

}  // namespace jax_ops
