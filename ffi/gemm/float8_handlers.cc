// Only Hopper multiplies in float8. Elsewhere the references compute the same rounding in wider types.
#include "common/handler.h"
#include "gemm/linear.h"
#include "gemm/step_linear.h"

#if JAX_OPS_CUDA
namespace jax_ops {
namespace {

void Project(const Cuda& cuda, const Call& call) {
  const auto [input, weight, scale, bias] = call.operands<4>();
  Run(cuda, Linear{.input = input, .weight = weight, .bias = bias, .out = call.result(), .scale = scale});
}

void Activate(const Cuda& cuda, const Call& call) {
  const auto [input, weight, scale, bias, out_scale] = call.operands<5>();
  const std::string_view name = call.text("activation");
  Run(cuda, Linear{.input = input,
                   .weight = weight,
                   .bias = bias,
                   .out = call.result(),
                   .activation = ActivationNamed(name),
                   .gated = IsGated(name),
                   .scale = scale,
                   .out_scale = out_scale});
}

// The first result is the norm if that has a weight, and otherwise the sum.
void AddNormalize(const Cuda& cuda, const Call& call) {
  const auto [input, weight, scale, bias, residual, norm_weight, norm_bias] = call.operands<7>();
  const auto [wide, narrow] = call.results<2>();
  Run(cuda, Linear{.input = input,
                   .weight = weight,
                   .bias = bias,
                   .out = norm_weight ? wide : Tensor{},
                   .residual = residual,
                   .norm_weight = norm_weight,
                   .norm_bias = norm_bias,
                   .epsilon = call.real("epsilon"),
                   .norm_kind = NormKindNamed(call.text("kind")),
                   .sum = norm_weight ? Tensor{} : wide,
                   .narrow = narrow,
                   .scale = scale});
}

void Widen(const Cuda& cuda, const Call& call) {
  const auto [input, weight, scale, bias, out_scale, residual] = call.operands<6>();
  const std::string_view activation = call.text("activation"), norm = call.text("norm");
  StepLinear op{.input = input,
                .weight = weight,
                .bias = bias,
                .epsilon = call.real("epsilon"),
                .residual = residual,
                .out = call.result(),
                .activation = ActivationNamed(activation),
                .gated = IsGated(activation),
                .scale = scale,
                .out_scale = out_scale};
  if (norm != "none") op.norm_kind = NormKindNamed(norm);
  Stream(cuda, op);
}

[[maybe_unused]] const bool added =
    Register<Cuda, Project>("float8_linear") && Register<Cuda, Activate>("float8_linear_activate") &&
    Register<Cuda, AddNormalize>("float8_linear_add_norm") && Register<Cuda, Widen>("widening_linear");

}  // namespace
}  // namespace jax_ops
#endif
