#include "common/handler.h"
#include "norm/norm.h"

namespace jax_ops {

JAX_OPS_HANDLER(bert_add_norm) {
  const auto [input, residual, weight, bias] = call.operands<4>();
  Run(device, AddNorm{input, residual, {weight, bias, call.result(), call.real("epsilon")}});
}

JAX_OPS_HANDLER(bert_embedding) {
  const auto [tokens, positions, types, weight, bias, token_ids, position_ids, type_ids] = call.operands<8>();
  Run(device, Embedding{{tokens, positions, types},
                        {token_ids, position_ids, type_ids},
                        {weight, bias, call.result(), call.real("epsilon")}});
}

}  // namespace jax_ops
