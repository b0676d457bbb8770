#include "common/handler.h"
#include "decode/attention.h"
#include "decode/linear.h"
#include "gemm/linear.h"

namespace jax_ops {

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
  const bool gated = call.text("activation") == "swiglu";
  const Activation activation = gated ? Activation::kNone : ActivationNamed(call.text("activation"));
  Run(device, StepLinear{input, weight, bias, norm_weight, norm_bias, residual, call.result(),
                         call.real("epsilon"), activation, gated});
}

}  // namespace jax_ops
