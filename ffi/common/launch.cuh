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
  cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  const unsigned count = cuda.chained + (grid.cluster > 0);
  Check(use(cudaLaunchConfig_t{dim3(grid.blocks), dim3(grid.threads), static_cast<size_t>(grid.shared_bytes),
                               cuda.stream, attributes + !cuda.chained, count}));
}

template <class... Params, class... Args>
void Launch(const Cuda& cuda, void (*kernel)(Params...), Grid grid, const Args&... args) {
  if (grid.blocks == 0) return;
  Configure(cuda, kernel, grid,
            [&](const auto& config) { return cudaLaunchKernelEx(&config, kernel, args...); });
}

// How many clusters run at once. A cluster stays inside one GPC, so some multiprocessors may be left over.
template <class Kernel>
int ResidentClusters(Cuda cuda, Kernel kernel, Grid grid) {
  cuda.chained = false;
  int clusters;
  Configure(cuda, kernel, grid,
            [&](const auto& config) { return cudaOccupancyMaxActiveClusters(&clusters, kernel, &config); });
  return clusters;
}

// The two halves of a chained launch; without one they do nothing. A kernel admits its successor at once, and
// may read weights before its predecessor is done, but must touch nothing that a kernel of the chain writes.
__device__ inline void AdmitSuccessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void AwaitPredecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline int64_t GlobalThread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

}  // namespace jax_ops
