// What a handler needs to run the bodies of other handlers.
#pragma once

#include <memory>

#include "common/handler.h"

namespace jax_ops {

template <class Device>
Body<Device> BodyNamed(std::string_view name);

// An attribute that is an array.
std::span<const int64_t> Integers(const Call& call, std::string_view name);

// An attribute that is a dictionary, to serve as another call's `attributes` while this one lasts.
std::shared_ptr<const void> NestedAttributes(const Call& call, std::string_view name);

}  // namespace jax_ops
