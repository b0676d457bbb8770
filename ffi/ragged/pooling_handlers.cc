#include "common/handler.h"
#include "ragged/pooling.h"

namespace jax_ops {
namespace {

Pooling PoolingNamed(std::string_view name) {
  if (name == "max") return Pooling::kMax;
  if (name == "cls") return Pooling::kFirst;
  if (name == "last") return Pooling::kLast;
  Require(name == "mean", "unknown mode of pooling");
  return Pooling::kMean;
}

}  // namespace

JAX_OPS_HANDLER(nested_pool) {
  const auto [values, offsets] = call.operands<2>();
  const PoolRule rule{Offsets(offsets, values.dim(0)), PoolingNamed(call.text("mode"))};
  Run(device, Pool{values, call.result(), rule});
}

}  // namespace jax_ops
