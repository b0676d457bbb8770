// What handlers ask of the CUDA runtime, besides launches.
#include <cstdio>
#include <map>
#include <mutex>
#include <thread>

#include "common/launch.cuh"
#include "common/probe.h"

namespace jax_ops {
namespace {

__global__ void Trap() { __trap(); }

int Attribute(int ordinal, cudaDeviceAttr which) {
  int value;
  Check(cudaDeviceGetAttribute(&value, which, ordinal));
  return value;
}

}  // namespace

Cuda Cuda::On(CUstream_st* stream) {
  int ordinal;
  Check(cudaGetDevice(&ordinal));
  return {.stream = stream,
          .ordinal = ordinal,
          .multiprocessors = Attribute(ordinal, cudaDevAttrMultiProcessorCount),
          .capability = 10 * Attribute(ordinal, cudaDevAttrComputeCapabilityMajor) +
                        Attribute(ordinal, cudaDevAttrComputeCapabilityMinor)};
}

void Cuda::Fill(void* data, int byte, int64_t bytes) const {
  if (bytes > 0) Check(cudaMemsetAsync(data, byte, bytes, stream));
}

void Copy(const Cuda& cuda, void* to, const void* from, int64_t bytes) {
  Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, cuda.stream));
}

LoadedKernel LoadKernel(const Cuda& cuda, const void* kernel) {
  static std::mutex mutex;
  static std::map<std::pair<int, const void*>, LoadedKernel> loaded;
  const std::lock_guard lock(mutex);
  if (const auto found = loaded.find({cuda.ordinal, kernel}); found != loaded.end()) return found->second;

  cudaFuncAttributes attributes;
  Check(cudaFuncGetAttributes(&attributes, kernel));
  const int room = Attribute(cuda.ordinal, cudaDevAttrMaxSharedMemoryPerBlockOptin);
  Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             room - static_cast<int>(attributes.sharedSizeBytes)));
  return loaded[{cuda.ordinal, kernel}] = {.can_await_predecessor = attributes.ptxVersion >= 90};
}

// XLA notes a call's buffers before it records the call into its graph. If the recording then fails, the next
// call with those buffers looks unchanged, and replays the graph on an earlier call's buffers without
// reaching any handler. Only a trap can stop that: from then on, everything on this GPU is an error.
void HaltIfRecording(CUstream_st* stream, const std::string& cause) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaStreamIsCapturing(stream, &status);
  if (status == cudaStreamCaptureStatusNone) return;
  // XLA may report the trap in place of the cause.
  std::fprintf(stderr,
               "jax_ops: %s. This GPU is halted until the process ends, so that no wrong result follows.\n",
               cause.c_str());
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;  // a recording thread may not wait otherwise
  cudaThreadExchangeStreamCaptureMode(&mode);
  Trap<<<1, 1, 0, cudaStreamPerThread>>>();
  cudaStreamSynchronize(cudaStreamPerThread);
  cudaThreadExchangeStreamCaptureMode(&mode);
}

CudaProbe ProbeCuda(int ordinal) {
  CudaProbe probe{.runtime_version = CUDART_VERSION};
  // On a thread of its own, which leaves the caller's current device as it is.
  std::thread([&] {
    cudaDriverGetVersion(&probe.driver_version);
    cudaFuncAttributes attributes;
    cudaError_t status = cudaSetDevice(ordinal);
    if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, Trap);
    if (status != cudaSuccess) probe.error = cudaGetErrorName(status);
  }).join();
  return probe;
}

}  // namespace jax_ops
