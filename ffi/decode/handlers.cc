#include "attention/read_variant.h"
#include "common/handler.h"
#include "decode/attention.h"
#include "decode/linear.h"
#include "gemm/linear.h"

namespace jax_ops {

JAX_OPS_HANDLER(decode_attention) {
  const auto [q, keys, values, lengths, slopes, relative_bias, sinks] = call.operands<7>();
  const Variant variant = ReadVariant(call, slopes, relative_bias, sinks);
  Run(device, DecodeAttention{q, keys, values, lengths, {}, call.result(), call.workspace, variant});
}

JAX_OPS_HANDLER(step_attention) {
  const auto [qkv, old_keys, old_values, lengths, slopes, rotation] = call.operands<6>();
  const auto [out, keys, values] = call.results<3>();
  const Variant variant = ReadVariant(call, slopes, {}, {});
  Run(device, DecodeAttention{qkv, keys, values, lengths, rotation, out, call.workspace, variant});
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
