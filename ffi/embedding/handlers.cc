#include "common/handler.h"
#include "embedding/lookup_backward.h"
#include "norm/backward.h"

namespace jax_ops {

JAX_OPS_HANDLER(bert_embedding) {
  const auto [tokens, positions, types, weight, bias, token_ids, position_ids, type_ids] = call.operands<8>();
  Run(device, Embedding{{tokens, positions, types},
                        {token_ids, position_ids, type_ids},
                        {weight, bias, call.result(), call.real("epsilon")}});
}

JAX_OPS_HANDLER(bert_embedding_backward) {
  const auto [tokens, positions, types, weight, token_ids, position_ids, type_ids, cotangent] =
      call.operands<8>();
  const auto [d_sum, sums] = call.results<2>();
  const NormBackward norm{weight, cotangent, d_sum, {sums, call.workspace}, call.real("epsilon")};
  Run(device, EmbeddingBackward{{tokens, positions, types}, {token_ids, position_ids, type_ids}, norm});
}

JAX_OPS_HANDLER(lookup_backward) {
  const auto [rows, ids] = call.operands<2>();
  Run(device, LookupBackward{rows, ids, call.result(), call.workspace});
}

}  // namespace jax_ops
