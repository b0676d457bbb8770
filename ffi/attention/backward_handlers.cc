#include "attention/backward.h"
#include "common/handler.h"

namespace jax_ops {
namespace {

// What both forms share: the last five operands, the last result and the attributes.
AttentionBackward Complete(AttentionBackward op, const Call& call, int kv_heads) {
  const auto rest = std::span(call.operand_list).last<5>();
  const Tensor &slopes = rest[0], &seeds = rest[1], &out = rest[2], &log_sum_exp = rest[3], &d_out = rest[4];
  op.out = Heads(out), op.d_out = Heads(d_out);
  op.heads = out.dim(1), op.group = op.heads / kv_heads, op.head_size = out.dim(2);
  op.scale = call.real("scale");
  op.causal = call.flag("causal");
  op.slopes = slopes;
  op.dropout = Dropout(seeds, call.precise("dropout_rate"));
  op.log_sum_exp = log_sum_exp.as<float>();
  op.slope_terms = call.result_list.back().as<float>();
  op.states = static_cast<QueryState*>(call.workspace.data);
  return op;
}

}  // namespace

JAX_OPS_HANDLER(varlen_attention_backward) {
  const auto [q, k, v, offsets_q, offsets_k, slopes, seeds, out, log_sum_exp, d_out] = call.operands<10>();
  const auto [d_q, d_k, d_v, slope_terms] = call.results<4>();
  AttentionBackward op{};
  op.q = Heads(q), op.k = Heads(k), op.v = Heads(v);
  op.d_q = Heads(d_q), op.d_k = Heads(d_k), op.d_v = Heads(d_v);
  op.queries = {offsets_q, q.dim(0)}, op.keys = {offsets_k, k.dim(0)};
  Run(device, Complete(op, call, k.dim(1)));
}

JAX_OPS_HANDLER(varlen_attention_qkv_backward) {
  const auto [qkv, offsets, slopes, seeds, out, log_sum_exp, d_out] = call.operands<7>();
  const auto [d_qkv, slope_terms] = call.results<2>();
  const int heads = call.integer("H"), kv_heads = call.integer("G");
  AttentionBackward op{};
  op.q = Heads(qkv), op.k = Heads(qkv, heads), op.v = Heads(qkv, heads + kv_heads);
  op.d_q = Heads(d_qkv), op.d_k = Heads(d_qkv, heads), op.d_v = Heads(d_qkv, heads + kv_heads);
  op.queries = op.keys = {offsets, qkv.dim(0)};
  Run(device, Complete(op, call, kv_heads));
}

}  // namespace jax_ops
