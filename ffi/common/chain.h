// The device to launch on so that a kernel starts while the one before it ends; see Cuda::chained.
#pragma once

#include "common/devices.h"

namespace jax_ops {

inline Cpu Chained(const Cpu& cpu) { return cpu; }

inline Cuda Chained(Cuda cuda) {
  cuda.chained = cuda.capability == 90;  // later GPUs run sm_80's PTX, which cannot wait for a predecessor
  return cuda;
}

}  // namespace jax_ops
