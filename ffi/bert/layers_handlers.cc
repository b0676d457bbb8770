// All of a BERT's layers in one call, so that each kernel can start while the one before it ends. XLA records
// every custom call as a CUDA graph of its own, and nothing overlaps across those.
#include <cmath>

#include "attention/problem.h"
#include "common/chain.h"
#include "common/handler.h"
#include "gemm/linear.h"
#include "norm/norm.h"

namespace jax_ops {
namespace {

// In the order of LayerWeights in jax_ops/ops/layers.py; each matrix and norm weight is followed by its bias.
enum Part { kQkv = 0, kOut = 2, kOutNorm = 4, kUp = 6, kDown = 8, kDownNorm = 10, kParts = 12 };

}  // namespace

JAX_OPS_HANDLER(bert_layers) {
  const std::vector<Tensor>& operands = call.operand_list;
  const int layers = (operands.size() - 3) / kParts, heads = call.integer("heads");
  const Tensor out = call.result();
  const int64_t rows = out.dim(0), width = out.dim(1), inner = operands.at(2 + kUp * layers).dim(0);
  const Offsets offsets(operands[1], rows);

  // The workspace is a narrow buffer and a wide one, each used over and over.
  const int64_t narrow_shape[] = {rows, width}, qkv_shape[] = {rows, 3 * width},
                inner_shape[] = {rows, inner};
  const int64_t qkv_heads[] = {rows, 3 * heads, width / heads}, out_heads[] = {rows, heads, width / heads};
  char *narrow = call.workspace.as<char>(), *wide = narrow + out.bytes();
  const auto view = [&](char* data, std::span<const int64_t> shape) {
    return Tensor{data, out.type, out.element_bytes, shape};
  };

  const Device chained = Chained(device);
  const float epsilon = call.real("epsilon");
  const bool fuses_norm = call.flag("fuses_norm");
  for (int layer = 0; layer < layers; ++layer) {
    const auto part = [&](int which) { return operands[2 + which * layers + layer]; };
    const auto linear = [&](const Tensor& input, Part matrix, const Tensor& result) {
      return Linear{input, part(matrix), part(matrix + 1), result};
    };
    const auto add_norm = [&](const Tensor& input, Part matrix, Part norm, const Tensor& residual,
                              char* spare) {
      Linear op = linear(input, matrix, fuses_norm ? out : view(spare, narrow_shape));
      if (fuses_norm)
        op.residual = residual, op.norm_weight = part(norm), op.norm_bias = part(norm + 1),
        op.epsilon = epsilon;
      Run(chained, op);
      if (!fuses_norm) Run(chained, AddNorm{op.out, residual, {part(norm), part(norm + 1), out, epsilon}});
    };

    const Tensor hidden = layer == 0 ? operands[0] : out, qkv = view(wide, qkv_heads);
    Run(layer == 0 ? device : chained, linear(hidden, kQkv, view(wide, qkv_shape)));
    Run(chained, Attention{.q = Heads(qkv),
                           .k = Heads(qkv, heads),
                           .v = Heads(qkv, 2 * heads),
                           .out = Heads(view(narrow, out_heads)),
                           .layout = Layout::Packed(offsets, offsets),
                           .heads = heads,
                           .group = 1,
                           .head_size = static_cast<int>(width / heads),
                           .variant = {.scale = 1 / std::sqrt(static_cast<float>(width / heads))},
                           .schedule = operands.back()});
    add_norm(view(narrow, narrow_shape), kOut, kOutNorm, hidden, wide);
    Linear up = linear(out, kUp, view(wide, inner_shape));
    up.activation = ActivationNamed(call.text("activation"));
    Run(chained, up);
    add_norm(up.out, kDown, kDownNorm, out, narrow);
  }
}

}  // namespace jax_ops
