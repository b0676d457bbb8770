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

JAX_OPS_HANDLER(cache_heads) {
  const auto [qkv, old_keys, old_values, slots, rotation] = call.operands<5>();
  const auto [queries, key_pages, value_pages] = call.results<3>();
  Run(device, PrepareHeads{.qkv = qkv,
                           .out = queries,
                           .rotation = rotation,
                           .queries = queries.dim(1),
                           .keys = key_pages.dim(2),
                           .slots = slots,
                           .key_pages = key_pages,
                           .value_pages = value_pages});
}

}  // namespace jax_ops
