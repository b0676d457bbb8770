#include "common/handler.h"
#include "decode/attention.h"
#include "decode/linear.h"

namespace jax_ops {
namespace {

StepLinear::Activation ActivationNamed(std::string_view name) {
  using enum StepLinear::Activation;
  if (name == "relu") return kRelu;
  if (name == "gelu") return kGelu;
  if (name == "gelu_tanh") return kGeluTanh;
  if (name == "swiglu") return kSwiglu;
  Require(name == "none", "unknown activation");
  return kNone;
}

}  // namespace

JAX_OPS_HANDLER(decode_attention) {
  const auto [q, keys, values, lengths, slopes] = call.operands<5>();
  Run(device, DecodeAttention{
                  q, keys, values, lengths, slopes, {}, call.result(), call.workspace, call.real("scale")});
}

JAX_OPS_HANDLER(step_attention) {
  const auto [qkv, old_keys, old_values, lengths, slopes, rotation] = call.operands<6>();
  const auto [out, keys, values] = call.results<3>();
  Run(device,
      DecodeAttention{qkv, keys, values, lengths, slopes, rotation, out, call.workspace, call.real("scale")});
}

JAX_OPS_HANDLER(step_linear) {
  const auto [input, weight, bias, norm_weight, norm_bias, residual] = call.operands<6>();
  Run(device, StepLinear{input, weight, bias, norm_weight, norm_bias, residual, call.result(),
                         call.real("epsilon"), ActivationNamed(call.text("activation"))});
}

}  // namespace jax_ops
