// The device to launch on so that a kernel starts while the one before it ends; see Cuda::chained.
#pragma once

#include "common/devices.h"

namespace jax_ops {

inline Cpu Chained(const Cpu& cpu) { return cpu; }

inline Cuda Chained(Cuda cuda) {
  cuda.chained = true;
  return cuda;
}

}  // namespace jax_ops
