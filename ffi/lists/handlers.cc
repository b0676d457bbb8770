#include <cmath>
#include <utility>

#include "common/handler.h"
#include "lists/members.h"

namespace jax_ops {
namespace {

// A call's operands are its lists one after the other, then its single arrays.
class Lists {
 public:
  Lists(const Call& call, int lists, int singles)
      : operands_(call.operand_list), size_(call.result_list.size()) {
    Require(size_ > 0 && std::ssize(operands_) == lists * size_ + singles,
            "the call has the wrong number of buffers");
  }
  int size() const { return size_; }
  const Tensor& operator()(int list, int member) const { return operands_[list * size_ + member]; }
  const Tensor& last() const { return operands_.back(); }

 private:
  const std::vector<Tensor>& operands_;
  int size_;
};

int AxisOf(const Tensor& x, const Call& call) {
  const int axis = call.integer("axis");
  return axis < 0 ? axis + x.rank() : axis;
}

int AsInt(int64_t size) {
  Require(size < 1 << 30, "a member has an axis of 2^30 or more elements");
  return size;
}

Interleaving Interleave(const Call& call, const Tensor& whole, const std::vector<Tensor>& parts,
                        bool splits) {
  const int axis = AxisOf(whole, call);
  Interleaving op{static_cast<char*>(whole.data), {}, whole.size(0, axis), whole.bytes(axis + 1), splits};
  for (const Tensor& part : parts) op.parts.push_back(static_cast<char*>(part.data));
  return op;
}

FloatList<MatmulMember> Matmuls(const Call& call, bool transposed) {
  const Lists lists(call, 2, 1);
  FloatList<MatmulMember> op{lists(0, 0), lists.last().as<float>()};
  for (int i = 0; i < lists.size(); ++i) {
    const Tensor &x = lists(0, i), &y = lists(1, i), &out = call.result_list[i];
    op.members.push_back({x.data, y.data, out.data, AsInt(out.size(0, -2)), AsInt(out.dim(-2)),
                          AsInt(out.dim(-1)), AsInt(x.dim(-1)), transposed});
  }
  return op;
}

}  // namespace

JAX_OPS_HANDLER(split_batch) { Run(device, Interleave(call, call.operands<1>()[0], call.result_list, true)); }

JAX_OPS_HANDLER(cat_batch) { Run(device, Interleave(call, call.result(), call.operand_list, false)); }

JAX_OPS_HANDLER(cat_direct_batch) {
  const Lists lists(call, 2, 1);
  CopyList op;
  for (int i = 0; i < lists.size(); ++i) {
    const Tensor &added = lists(1, i), &buffer = call.result_list[i];
    const int axis = AxisOf(buffer, call);
    op.members.push_back({static_cast<const char*>(added.data), static_cast<char*>(buffer.data),
                          added.size(0, axis), added.bytes(axis), added.bytes(axis), buffer.bytes(axis),
                          lists.last().as<int32_t>() + i, buffer.bytes(axis + 1)});
  }
  Run(device, op);
}

JAX_OPS_HANDLER(mul_batch) {
  const Lists lists(call, 1, 1);
  FloatList<ScaleMember> op{lists(0, 0), lists.last().as<float>()};
  for (int i = 0; i < lists.size(); ++i)
    op.members.push_back({lists(0, i).data, call.result_list[i].data, lists(0, i).size()});
  Run(device, op);
}

JAX_OPS_HANDLER(softmax_batch) {
  const Lists lists(call, 1, 0);
  FloatList<SoftmaxMember> op{lists(0, 0)};
  for (int i = 0; i < lists.size(); ++i) {
    const Tensor& x = lists(0, i);
    const int axis = AxisOf(x, call);
    if (x.size() == 0) continue;
    op.members.push_back(
        {x.data, call.result_list[i].data, x.size() / x.dim(axis), x.dim(axis), x.size(axis + 1)});
  }
  Run(device, op);
}

JAX_OPS_HANDLER(matmul_batch) { Run(device, Matmuls(call, false)); }

JAX_OPS_HANDLER(matmul_transb_batch) { Run(device, Matmuls(call, true)); }

JAX_OPS_HANDLER(attention_batch) {
  const Lists lists(call, 4, 0);
  const int64_t group = call.integer("group");
  const bool has_scale = call.flag("has_scale");
  FloatList<AttentionMember> op{lists(0, 0)};
  for (int i = 0; i < lists.size(); ++i) {
    const Tensor &q = lists(0, i), &k = lists(1, i), &v = lists(2, i), &mask = lists(3, i),
                 &out = call.result_list[i];
    if (out.size() == 0) continue;
    op.members.push_back({q.data, k.data, v.data, mask.data, out.data, AsInt(k.dim(0)),
                          AsInt(group * q.dim(1)), AsInt(q.dim(1)), AsInt(k.dim(1)), AsInt(k.dim(2)),
                          AsInt(v.dim(2)), mask.element_bytes,
                          has_scale ? call.real("scale") : 1 / std::sqrt(std::max<float>(1, q.dim(2)))});
  }
  Run(device, op);
}

}  // namespace jax_ops
