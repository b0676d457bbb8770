// The list of handlers in this build. Handlers add themselves to it when the module loads.
#pragma once

#include <vector>

struct XLA_FFI_CallFrame;
struct XLA_FFI_Error;

namespace jax_ops {

struct Handler {
  const char* name;
  const char* platform;
  XLA_FFI_Error* (*entry)(XLA_FFI_CallFrame*);
};

std::vector<Handler>& Registry();

// For tests: fills results with NaN bits before each handler runs, so that an unwritten element shows.
void PoisonResults(bool enabled);
// For tests: makes a newer GPU run the kernels of an older one.
void LimitCapability(int capability);
// For tests: makes CUDA refuse every launch.
void SpoilLaunches(bool enabled);

}  // namespace jax_ops
