#include "bert/lookup_backward.h"
#include "common/handler.h"
#include "norm/backward.h"

namespace jax_ops {
namespace {

NormBackward NormOf(const Call& call, const Tensor& weight, const Tensor& cotangent) {
  const auto [d_sum, sums] = call.results<2>();
  return {weight, cotangent, d_sum, {sums, call.workspace}, call.real("epsilon")};
}

}  // namespace

JAX_OPS_HANDLER(bert_add_norm_backward) {
  const auto [input, residual, weight, cotangent] = call.operands<4>();
  Run(device, AddNormBackward{input, residual, NormOf(call, weight, cotangent)});
}

JAX_OPS_HANDLER(bert_embedding_backward) {
  const auto [tokens, positions, types, weight, token_ids, position_ids, type_ids, cotangent] =
      call.operands<8>();
  Run(device,
      EmbeddingBackward{
          {tokens, positions, types}, {token_ids, position_ids, type_ids}, NormOf(call, weight, cotangent)});
}

JAX_OPS_HANDLER(lookup_backward) {
  const auto [rows, ids] = call.operands<2>();
  Run(device, LookupBackward{rows, ids, call.result(), call.workspace});
}

}  // namespace jax_ops
