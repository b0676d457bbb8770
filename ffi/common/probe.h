// Whether a GPU and its driver can run the kernels of this build.
#pragma once

#include <string>

namespace jax_ops {

struct CudaProbe {
  std::string error;  // CUDA's name for why a kernel does not load; empty if it does
  // Each is 1000 * major + 10 * minor. The driver's is the newest CUDA that it runs.
  int runtime_version;
  int driver_version;
};

CudaProbe ProbeCuda(int ordinal);

}  // namespace jax_ops
