#include "common/handler.h"
#include "rope/heads.h"
#include "rope/rope.h"

namespace jax_ops {
namespace {

Rope RopeOf(const Call& call, bool backward) {
  const auto [x, positions, frequencies, remainders] = call.operands<4>();
  return {x, positions, frequencies, remainders, call.result(), backward};
}

}  // namespace

JAX_OPS_HANDLER(rope) { Run(device, RopeOf(call, /*backward=*/false)); }
JAX_OPS_HANDLER(rope_backward) { Run(device, RopeOf(call, /*backward=*/true)); }

JAX_OPS_HANDLER(prepare_heads) {
  const auto [qkv, query_weight, key_weight, rotation] = call.operands<4>();
  Run(device, PrepareHeads{qkv, call.result(), query_weight, key_weight, rotation, call.integer("queries"),
                           call.integer("keys"), call.real("epsilon")});
}

}  // namespace jax_ops
