#include "attention/problem.h"
#include "attention/schedule.h"
#include "common/handler.h"

namespace jax_ops {
namespace {

// What both forms share: the last three operands, the results and the attributes.
Attention Complete(Attention op, const Call& call, int kv_heads) {
  const auto extras = std::span(call.operand_list).last<3>();
  op.out = Heads(call.result_list.at(0));
  op.heads = op.out.heads_in_buffer;
  op.group = op.heads / kv_heads;
  op.head_size = op.out.head_size;
  op.scale = call.real("scale");
  op.causal = call.flag("causal");
  op.slopes = extras[0];
  op.dropout = Dropout(extras[1], call.precise("dropout_rate"));
  op.schedule = extras[2];
  if (call.result_list.size() > 1) op.log_sum_exp = call.result_list[1].as<float>();
  return op;
}

Attention Split(const Call& call) {
  const auto [q, k, v, offsets_q, offsets_k, slopes, seeds, schedule] = call.operands<8>();
  return Complete({.q = Heads(q),
                   .k = Heads(k),
                   .v = Heads(v),
                   .queries = {offsets_q, q.dim(0)},
                   .keys = {offsets_k, k.dim(0)}},
                  call, k.dim(1));
}

Attention Fused(const Call& call) {
  const auto [qkv, offsets, slopes, seeds, schedule] = call.operands<5>();
  const int heads = call.integer("H"), kv_heads = call.integer("G");
  return Complete({.q = Heads(qkv),
                   .k = Heads(qkv, heads),
                   .v = Heads(qkv, heads + kv_heads),
                   .queries = {offsets, qkv.dim(0)},
                   .keys = {offsets, qkv.dim(0)}},
                  call, kv_heads);
}

#if JAX_OPS_CUDA
void MakeSchedule(const Cuda& cuda, const Call& call) {
  const auto [queries, keys] = call.operands<2>();
  Fill(cuda, Schedule(call.result()), {queries, call.integer("queries")}, {keys, call.integer("keys")});
}
[[maybe_unused]] const bool schedule_added = Register<Cuda, MakeSchedule>("attention_schedule");
#endif

}  // namespace

JAX_OPS_HANDLER(varlen_attention) { Run(device, Split(call)); }
JAX_OPS_HANDLER(varlen_attention_with_lse) { Run(device, Split(call)); }
JAX_OPS_HANDLER(varlen_attention_qkv) { Run(device, Fused(call)); }
JAX_OPS_HANDLER(varlen_attention_qkv_with_lse) { Run(device, Fused(call)); }

}  // namespace jax_ops
