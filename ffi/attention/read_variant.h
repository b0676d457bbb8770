// A Variant from a handler's call.
#pragma once

#include "attention/variant.h"
#include "common/handler.h"

namespace jax_ops {

inline Window ReadWindow(const Call& call) {
  const auto side = [&](const char* name) {
    return static_cast<int>(Clamp<int64_t>(call.integer(name), 0, Window::kUnbounded));
  };
  return {.left = side("left"), .right = side("right")};
}

inline Variant ReadVariant(const Call& call, const Tensor& slopes, const Tensor& relative_bias,
                           const Tensor& sinks) {
  Require(!relative_bias || relative_bias.dim(1) % 2 == 1, "relative_bias must have an odd width");
  return {.scale = call.real("scale"),
          .window = ReadWindow(call),
          .softcap = call.real("softcap"),
          .slopes = PerHead(slopes),
          .sinks = PerHead(sinks),
          .relative_bias = relative_bias.as<float>(),
          .radius = relative_bias ? static_cast<int>(relative_bias.dim(1) / 2) : 0};
}

}  // namespace jax_ops
