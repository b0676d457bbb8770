// Attention comes in three forms, each forward and backward. They differ in their first operands:
//
//   split    q, k, v, offsets_q, offsets_k
//   fused    qkv, offsets
//   padded   q, k, v, query_lengths?, key_lengths?, segment_ids?
//
// All go on with slopes?, relative_bias?, sinks?, dropout_seeds?. The forward pass ends with its schedule;
// the backward pass with out, log_sum_exp, d_out, d_log_sum_exp?, and the schedules of the queries and the
// keys.
#include "attention/backward.h"
#include "attention/read_variant.h"
#include "attention/schedule.h"
#include "common/handler.h"

namespace jax_ops {
namespace {

constexpr int kForwardOperands = 1, kBackwardOperands = 6;  // after the dropout seeds
constexpr int kCounterBytes = 256;                          // at the start of the workspace

using Projections = std::array<Heads, 3>;

Projections Separate(std::span<const Tensor> buffers) {
  return {Heads(buffers[0]), Heads(buffers[1]), Heads(buffers[2])};
}

Projections PartsOf(const Tensor& qkv, const Call& call) {
  const int heads = call.integer("H"), kv_heads = call.integer("G");
  return {Heads(qkv), Heads(qkv, heads), Heads(qkv, heads + kv_heads)};
}

// What the first operands say.
struct Form {
  int operands;
  Projections projections;
  int64_t kv_heads;
  Layout layout;
  int64_t rows_per_seed;
};

Form Split(const Call& call) {
  const std::vector<Tensor>& operands = call.operand_list;
  const Tensor &q = operands.at(0), &k = operands.at(1);
  const Layout layout = Layout::Packed({operands.at(3), q.dim(0)}, {operands.at(4), k.dim(0)});
  return {5, Separate(operands), k.dim(1), layout, q.dim(0)};
}

Form Fused(const Call& call) {
  const Tensor& qkv = call.operand_list.at(0);
  const Offsets offsets(call.operand_list.at(1), qkv.dim(0));
  return {2, PartsOf(qkv, call), call.integer("G"), Layout::Packed(offsets, offsets), qkv.dim(0)};
}

Form Padded(const Call& call) {
  const std::vector<Tensor>& operands = call.operand_list;
  const Tensor &q = operands.at(0), &k = operands.at(1);
  const Layout layout =
      Layout::Padded(q.dim(0), q.dim(1), k.dim(1), operands.at(3), operands.at(4), operands.at(5));
  return {6, Separate(operands), k.dim(2), layout, q.dim(1)};
}

Attention Describe(const Form& form, const Call& call, int last_operands, const Tensor& out) {
  const auto rest = std::span(call.operand_list).subspan(form.operands);
  Require(std::ssize(rest) == 4 + last_operands, "the call has the wrong number of buffers");
  const Tensor &slopes = rest[0], &relative_bias = rest[1], &sinks = rest[2], &seeds = rest[3];
  return {.q = form.projections[0],
          .k = form.projections[1],
          .v = form.projections[2],
          .out = Heads(out),
          .layout = form.layout,
          .heads = static_cast<int>(out.dim(-2)),
          .group = static_cast<int>(out.dim(-2) / form.kv_heads),
          .head_size = static_cast<int>(out.dim(-1)),
          .variant = ReadVariant(call, slopes, relative_bias, sinks),
          .dropout = Dropout(seeds, call.precise("dropout_rate"), form.rows_per_seed),
          .counter = static_cast<int*>(call.workspace.data)};
}

Attention Forward(const Form& form, const Call& call) {
  Attention op = Describe(form, call, kForwardOperands, call.result_list.at(0));
  if (call.result_list.size() > 1) op.log_sum_exp = call.result_list[1].as<float>();
  op.schedule = call.operand_list.back();
  return op;
}

// The last result is the tables' gradients. The workspace holds the counters, those sums, and the states.
AttentionBackward Backward(const Form& form, const Projections& gradients, const Call& call) {
  const auto rest = std::span(call.operand_list).last<kBackwardOperands>();
  const Tensor& d_tables = call.result_list.back();
  AttentionBackward op{Describe(form, call, kBackwardOperands, rest[0])};
  op.log_sum_exp = rest[1].as<float>();
  op.d_out = Heads(rest[2]);
  op.d_log_sum_exp = rest[3].as<float>();
  op.schedule = rest[4], op.key_schedule = rest[5];
  op.d_q = gradients[0], op.d_k = gradients[1], op.d_v = gradients[2];

  auto* sums = reinterpret_cast<ExactSum*>(call.workspace.as<char>() + kCounterBytes);
  op.d_tables = {sums, d_tables.as<float>(), static_cast<int>(d_tables.dim(1))};
  op.states = reinterpret_cast<float*>(sums + d_tables.size());
  return op;
}

#if JAX_OPS_CUDA
void FillSchedule(const Cuda& cuda, const Call& call, const Layout& layout) {
  Fill(cuda, Schedule(call.result()), layout, ReadWindow(call), call.flag("by_key"),
       static_cast<int*>(call.workspace.data));
}

void SchedulePacked(const Cuda& cuda, const Call& call) {
  const auto [queries, keys] = call.operands<2>();
  FillSchedule(cuda, call, Layout::Packed({queries, call.integer("queries")}, {keys, call.integer("keys")}));
}

void SchedulePadded(const Cuda& cuda, const Call& call) {
  const auto [query_lengths, key_lengths, segment_ids] = call.operands<3>();
  FillSchedule(cuda, call,
               Layout::Padded(call.integer("batch"), call.integer("queries"), call.integer("keys"),
                              query_lengths, key_lengths, segment_ids));
}

void AttendToFloat8(const Cuda& cuda, const Call& call) { Run(cuda, Forward(Fused(call), call)); }

[[maybe_unused]] const bool added = Register<Cuda, AttendToFloat8>("varlen_attention_qkv_to_float8") &&
                                    Register<Cuda, SchedulePacked>("attention_schedule") &&
                                    Register<Cuda, SchedulePadded>("padded_attention_schedule");
#endif

}  // namespace

JAX_OPS_HANDLER(varlen_attention) { Run(device, Forward(Split(call), call)); }
JAX_OPS_HANDLER(varlen_attention_with_lse) { Run(device, Forward(Split(call), call)); }
JAX_OPS_HANDLER(varlen_attention_qkv) { Run(device, Forward(Fused(call), call)); }
JAX_OPS_HANDLER(varlen_attention_qkv_with_lse) { Run(device, Forward(Fused(call), call)); }
JAX_OPS_HANDLER(dot_product_attention) { Run(device, Forward(Padded(call), call)); }
JAX_OPS_HANDLER(dot_product_attention_with_lse) { Run(device, Forward(Padded(call), call)); }

JAX_OPS_HANDLER(varlen_attention_backward) {
  Run(device, Backward(Split(call), Separate(call.results<4>()), call));
}
JAX_OPS_HANDLER(varlen_attention_qkv_backward) {
  Run(device, Backward(Fused(call), PartsOf(call.results<2>()[0], call), call));
}
JAX_OPS_HANDLER(dot_product_attention_backward) {
  Run(device, Backward(Padded(call), Separate(call.results<4>()), call));
}

}  // namespace jax_ops
