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
  int cluster = 0;  // blocks to a cluster, on Hopper; 0 for a launch without clusters
};

// Calls use(config) with the runtime's description of a launch.
template <class Kernel, class Use>
void Configure(const Cuda& cuda, Kernel kernel, Grid grid, Use use) {
  Require(grid.blocks <= std::numeric_limits<int>::max(), "the problem needs more than 2^31 blocks");
  if (grid.shared_bytes > 32 * 1024) {
    Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes));
  }
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  Check(use(cudaLaunchConfig_t{dim3(grid.blocks), dim3(grid.threads), static_cast<size_t>(grid.shared_bytes),
                               cuda.stream, &cluster, grid.cluster > 0 ? 1u : 0u}));
}

template <class... Params, class... Args>
void Launch(const Cuda& cuda, void (*kernel)(Params...), Grid grid, const Args&... args) {
  if (grid.blocks == 0) return;
  Configure(cuda, kernel, grid,
            [&](const auto& config) { return cudaLaunchKernelEx(&config, kernel, args...); });
}

// How many clusters run at once. A cluster stays inside one GPC, so some multiprocessors may be left over.
template <class Kernel>
int ResidentClusters(const Cuda& cuda, Kernel kernel, Grid grid) {
  int clusters;
  Configure(cuda, kernel, grid,
            [&](const auto& config) { return cudaOccupancyMaxActiveClusters(&clusters, kernel, &config); });
  return clusters;
}

__device__ inline int64_t GlobalThread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

}  // namespace jax_ops
