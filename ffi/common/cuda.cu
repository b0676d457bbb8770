#include "common/launch.cuh"

namespace jax_ops {

Cuda Cuda::On(CUstream_st* stream) {
  int device;
  Check(cudaGetDevice(&device));
  const auto attribute = [device](cudaDeviceAttr which) {
    int value;
    Check(cudaDeviceGetAttribute(&value, which, device));
    return value;
  };
  return {stream, attribute(cudaDevAttrMultiProcessorCount),
          10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor)};
}

void Cuda::Fill(void* data, int byte, int64_t bytes) const {
  if (bytes > 0) Check(cudaMemsetAsync(data, byte, bytes, stream));
}

void Copy(const Cuda& cuda, void* to, const void* from, int64_t bytes) {
  Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, cuda.stream));
}

}  // namespace jax_ops
