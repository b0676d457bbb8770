// Checked kernel launches.
#pragma once

#include <cuda_runtime.h>

#include <limits>

#include "common/devices.h"
#include "common/tensor.h"

namespace jax_ops {

inline void Check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

// Grids have one axis, because gridDim.y ends at 65,535.
struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;  // blocks to a cluster; more than one needs Hopper
};

template <class... Params, class... Args>
void Launch(const Cuda& cuda, void (*kernel)(Params...), Grid grid, const Args&... args) {
  if (grid.blocks == 0) return;
  Require(grid.blocks <= std::numeric_limits<int>::max(), "the problem needs more than 2^31 blocks");
  if (grid.shared_bytes > 32 * 1024) {
    Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes));
  }
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  const cudaLaunchConfig_t config{
      dim3(grid.blocks), dim3(grid.threads), static_cast<size_t>(grid.shared_bytes),
      cuda.stream,       &cluster,           grid.cluster > 1 ? 1u : 0u};
  Check(cudaLaunchKernelEx(&config, kernel, args...));
}

__device__ inline int64_t GlobalThread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

}  // namespace jax_ops
