#include <cmath>

#include "attention/read_variant.h"
#include "common/chain.h"
#include "common/handler.h"
#include "decode/attention.h"
#include "decode/linear.h"
#include "gemm/linear.h"

namespace jax_ops {
namespace {

StepLinear Activated(StepLinear op, const Call& call) {
  op.gated = IsGated(call.text("activation"));
  op.activation = ActivationNamed(call.text("activation"));
  return op;
}

}  // namespace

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

JAX_OPS_HANDLER(step_linear) {
  const auto [input, weight, bias, norm_weight, norm_bias, residual] = call.operands<6>();
  StepLinear op{input, weight, bias, norm_weight, norm_bias, residual, call.result(), call.real("epsilon")};
  if (norm_weight) op.norm_kind = NormKindNamed(call.text("norm"));
  Run(device, Activated(op, call));
}

JAX_OPS_HANDLER(step_layers) {
  // The lists, in the order of the signature. Each weight is followed by its bias.
  enum Part { kKeys, kValues, kAttentionNorm, kQkv = 4, kOut = 6, kMlpNorm = 8, kUp = 10, kDown = 12 };
  const std::vector<Tensor>&operands = call.operand_list, &results = call.result_list;
  const Tensor &lengths = operands[1], &slopes = operands[2], &rotation = operands[3], &out = results[0];
  const int layers = results.size() / 2;
  const int64_t rows = out.dim(0), heads = call.integer("H"), size = call.integer("D");
  const int64_t qkv_shape[] = {rows, heads + 2 * call.integer("G"), size},
                context_shape[] = {rows, heads, size};
  const int64_t qkv_rows[] = {rows, qkv_shape[1] * size}, context_rows[] = {rows, heads * size};
  const int64_t wide_shape[] = {rows, call.integer("I")};

  Tensor records = call.workspace;
  int64_t spare_bytes[] = {records.bytes()};
  records.shape = spare_bytes;
  const auto take = [&](std::span<const int64_t> shape) {
    const Tensor taken{records.data, out.type, out.element_bytes, shape};
    const int64_t bytes = CeilDiv(taken.bytes(), 256) * 256;
    records.data = records.as<char>() + bytes, spare_bytes[0] -= bytes;
    return taken;
  };
  const auto reshaped = [](Tensor tensor, std::span<const int64_t> shape) {
    return tensor.shape = shape, tensor;
  };
  const Tensor qkv = take(qkv_shape), context = take(context_shape), wide = take(wide_shape);

  const Device chained = Chained(device);
  const float epsilon = call.real("epsilon"), scale = 1 / std::sqrt(static_cast<float>(size));
  for (int layer = 0; layer < layers; ++layer) {
    const auto part = [&](int which) { return operands[4 + which * layers + layer]; };
    const auto after_norm = [&](const Tensor& input, Part norm, Part matrix, const Tensor& result,
                                const Tensor& upcoming) {
      return StepLinear{.input = input,
                        .weight = part(matrix),
                        .bias = part(matrix + 1),
                        .norm_weight = part(norm),
                        .norm_bias = part(norm + 1),
                        .out = result,
                        .epsilon = epsilon,
                        .upcoming = upcoming,
                        .norm_kind = NormKindNamed(call.text("norm"))};
    };
    const auto onto = [&](const Tensor& residual, const Tensor& input, Part matrix, const Tensor& upcoming) {
      return StepLinear{input, part(matrix), part(matrix + 1), {}, {}, residual, out, epsilon,
                        {},    false,        upcoming};
    };
    const Tensor hidden = layer == 0 ? operands[0] : out;
    const Tensor next_qkv = layer + 1 < layers ? operands[4 + kQkv * layers + layer + 1] : Tensor{};
    Run(layer == 0 ? device : chained,
        after_norm(hidden, kAttentionNorm, kQkv, reshaped(qkv, qkv_rows), part(kOut)));
    Run(chained, DecodeAttention{qkv, results[1 + layer], results[1 + layers + layer], lengths, rotation,
                                 context, records, Variant{.scale = scale, .slopes = PerHead(slopes)}});
    Run(chained, onto(hidden, reshaped(context, context_rows), kOut, part(kUp)));
    Run(chained, Activated(after_norm(out, kMlpNorm, kUp, wide, part(kDown)), call));
    Run(chained, onto(out, wide, kDown, next_qkv));
  }
}

}  // namespace jax_ops
