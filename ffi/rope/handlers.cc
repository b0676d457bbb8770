#include "common/handler.h"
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

}  // namespace jax_ops
