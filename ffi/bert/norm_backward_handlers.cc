#include "bert/norm_backward.h"
#include "common/handler.h"

namespace jax_ops {

void AddNormBackwardOnCpu(const Cpu& device, const Call& call) {
  const auto [input, residual, weight, cotangent] = call.operands<4>();
  const auto [d_sum, d_weight, d_bias] = call.results<3>();
  Run(device,
      AddNormBackward{input, residual, weight, cotangent, d_sum, d_weight, d_bias, call.real("epsilon")});
}
const bool added = Register<Cpu, AddNormBackwardOnCpu>("bert_add_norm_backward");

}  // namespace jax_ops
