// The Hopper toolkit: mbarriers, TMA, clusters and wgmma. For *_sm90.cu files only.
#pragma once

#include <cuda.h>

#include <initializer_list>

#include "common/launch.cuh"
#include "common/mma.cuh"

namespace jax_ops {

inline constexpr int kWarpgroup = 128;

// ---- Roles

// Tells the compiler that the whole warp holds one value, which it then keeps in a uniform register.
__device__ inline int Uniform(int value) { return __shfl_sync(~0u, value, 0); }
__device__ inline int UniformWarp() { return Uniform(threadIdx.x / 32); }

__device__ inline bool ElectOne() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

template <int kRegisters>
__device__ inline void ShrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void GrowRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Waits for the `threads` that name the same barrier, from 1 to 15.
__device__ inline void SyncThreads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// ---- Clusters

__device__ inline int ClusterRank() { return __clusterRelativeBlockRank(); }
__device__ inline int ClusterIndex() { return __clusterIdx().x; }
__device__ inline int ClusterCount() { return __clusterGridDimInClusters().x; }

// Relaxed: it orders barrier initialisation and lifetimes, but no other memory.
__device__ inline void SyncCluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
                   : "memory");
}

// Also lets each block read what the others have written to their shared memory. A plain release would wait
// for global memory too.
__device__ inline void SyncClusterMemory() {
#if __CUDACC_VER_MAJOR__ >= 13
  asm volatile("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;" ::
                   : "memory");
#else
  asm volatile("barrier.cluster.arrive.release;" ::: "memory");
#endif
  asm volatile("barrier.cluster.wait.acquire;" ::: "memory");
}

// Where `local` lies in the shared memory of the cluster's block `rank`.
__device__ inline uint32_t RemoteAddress(const void* local, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(SharedAddress(local)), "r"(rank));
  return address;
}

__device__ inline float4 LoadRemote(const float* local, int rank) {
  float4 values;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(values.x), "=f"(values.y), "=f"(values.z), "=f"(values.w)
               : "r"(RemoteAddress(local, rank))
               : "memory");
  return values;
}

// ---- Barriers

struct Barrier {
  uint64_t state;

  // One elected thread sets up many in a row. Lanes with one each would take turns, and a fence in each turn.
  __device__ void Init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(SharedAddress(this)), "r"(arrivals) : "memory");
  }
  __device__ void Arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(SharedAddress(this)) : "memory");
  }
  __device__ void ArriveAt(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(RemoteAddress(this, rank)) : "memory");
  }
  // Arrives, and holds the phase open until `bytes` have landed.
  __device__ void ArriveExpecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(SharedAddress(this)), "r"(bytes)
                 : "memory");
  }
  // Arrives once this thread's earlier CopyAsync calls have landed.
  __device__ void ArriveAfterCopies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(SharedAddress(this)) : "memory");
  }
  __device__ void Await(int parity) {
    asm volatile(
        "{ .reg .pred p; retry: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra retry; }" ::"r"(
            SharedAddress(this)),
        "r"(parity)
        : "memory");
  }
};

// Stores four floats in another block's shared memory, and counts their bytes on that block's barrier.
__device__ inline void Send(int rank, float4* to, float4 values, Barrier& barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
          RemoteAddress(to, rank)),
      "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(RemoteAddress(&barrier, rank))
      : "memory");
}

// The barriers of a circular buffer between loading threads and reading warps.
template <int kStages>
struct Ring {
  Barrier full[kStages], empty[kStages];

  struct Cursor {
    int stage = 0, parity = 0;

    __device__ void Advance() {
      if (++stage == kStages) stage = 0, parity ^= 1;
    }
    __device__ void Skip(int stages) {
      parity ^= (stage + stages) / kStages % 2;
      stage = (stage + stages) % kStages;
    }
  };

  __device__ void Init(int readers, int loaders = 1) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) full[stage].Init(loaders), empty[stage].Init(readers);
  }
  __device__ void AwaitFull(Cursor at) { full[at.stage].Await(at.parity); }
  __device__ void AwaitEmpty(Cursor at) { empty[at.stage].Await(at.parity ^ 1); }
};

// ---- TMA

struct MapAxis {
  int64_t size, stride;  // in elements
  int box;
};

// Describes a tensor of 16-bit elements, innermost axis first. A box's rows are 32, 64 or 128 bytes, and
// land swizzled; what lies outside the tensor lands as zeros.
inline CUtensorMap TensorMap(const void* data, std::initializer_list<MapAxis> axes) {
  // Looked up at run time, so that the module loads where there is no driver.
  static const auto encode = [] {
    void* function = nullptr;
    Check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
    Require(function, "the CUDA driver has no cuTensorMapEncodeTiled");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  cuuint64_t sizes[4], strides[4];
  cuuint32_t box[4], steps[4] = {1, 1, 1, 1};
  for (int i = 0; const MapAxis& axis : axes)
    sizes[i] = axis.size, strides[i] = 2 * axis.stride, box[i++] = axis.box;
  const auto swizzle = box[0] == 16   ? CU_TENSOR_MAP_SWIZZLE_32B
                       : box[0] == 32 ? CU_TENSOR_MAP_SWIZZLE_64B
                                      : CU_TENSOR_MAP_SWIZZLE_128B;
  CUtensorMap map;
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, axes.size(), const_cast<void*>(data),
                                 sizes, strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  Require(status == CUDA_SUCCESS, "TMA cannot describe a buffer");
  return map;
}

// Orders this thread's plain accesses to shared memory before later ones by TMA or wgmma.
__device__ inline void FenceBeforeAsyncAccess() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void PrefetchMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// The L2 cache's policies, as createpolicy encodes them. Data that is read for the last time should go first.
enum class Eviction : uint64_t { kNormal = 0x1000000000000000, kFirst = 0x12f0000000000000 };

__device__ inline void LoadBox(void* to, const CUtensorMap& map, Barrier& barrier, int4 at,
                               Eviction eviction) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, "
      "{%3, %4, %5, "
      "%6}], [%2], %7;" ::"r"(SharedAddress(to)),
      "l"(&map), "r"(SharedAddress(&barrier)), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w),
      "l"(static_cast<uint64_t>(eviction))
      : "memory");
}

// With several `blocks`, the box lands in each of the cluster's blocks, and counts on the barrier of each.
__device__ inline void LoadBox(void* to, const CUtensorMap& map, Barrier& barrier, int2 at, int blocks = 1,
                               Eviction eviction = Eviction::kNormal) {
#define JAX_OPS_LOAD(multicast, mask)                                                                  \
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes" multicast \
               ".L2::cache_hint [%0], [%1, {%3, %4}], [%2]" mask ", %6;" ::"r"(SharedAddress(to)),     \
               "l"(&map), "r"(SharedAddress(&barrier)), "r"(at.x), "r"(at.y),                          \
               "h"(uint16_t((1 << blocks) - 1)), "l"(static_cast<uint64_t>(eviction))                  \
               : "memory")
  if (blocks == 1) {
    JAX_OPS_LOAD("", "");
  } else {
    JAX_OPS_LOAD(".multicast::cluster", ", %5");
  }
#undef JAX_OPS_LOAD
}

// Into the L2 cache.
__device__ inline void PrefetchBox(const CUtensorMap& map, int2 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(at.x),
               "r"(at.y));
}

// What lies outside the tensor is not written.
__device__ inline void StoreBox(const void* from, const CUtensorMap& map, int2 at) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%1, {%2, %3}], [%0];" ::"r"(
                   SharedAddress(from)),
               "l"(&map), "r"(at.x), "r"(at.y)
               : "memory");
}

// Waits until this thread's stores have left shared memory.
__device__ inline void AwaitStores() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// The inverse of LoadMatrices.
__device__ inline void StoreMatrices(uint32_t address, const uint32_t (&fragment)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3]));
}

// ---- wgmma

// Describes a swizzled tile with rows of 64 or 128 bytes. Adding n to it moves the tile by 16n bytes.
// A transposed operand that is wider than a row goes on in a tile kNextTileBytes further.
template <int kRowBytes, int kNextTileBytes = 16>
__device__ inline uint64_t Descriptor(const void* tile) {
  constexpr uint64_t kSwizzle = kRowBytes == 128 ? 1 : 2, kEightRows = 8 * kRowBytes / 16;
  return kSwizzle << 62 | kEightRows << 32 | kNextTileBytes / 16 << 16 | (SharedAddress(tile) & 0x3ffff) / 16;
}

// Describes a plain row as the first of a tile. Row n is then the same memory from 16n bytes further on.
__device__ inline uint64_t RowDescriptor(const void* row) {
  constexpr uint64_t kNextEightRows = 8, kNextChunk = 1;
  return kNextEightRows << 32 | kNextChunk << 16 | (SharedAddress(row) & 0x3ffff) / 16;
}

// wgmma works behind the compiler's back. Pinning keeps other uses of its registers on their side of a fence.
__device__ inline void Pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void Pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
template <class Element, int kCount>
__device__ inline void Pin(Element (&array)[kCount]) {
#pragma unroll
  for (Element& element : array) Pin(element);
}

template <class... Registers>
__device__ inline void BeginProducts(Registers&... registers) {
  (Pin(registers), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void CommitProducts() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPendingGroups = 0, class... Registers>
__device__ inline void AwaitProducts(Registers&... registers) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPendingGroups) : "memory");
  (Pin(registers), ...);
}

// Inline PTX needs each accumulator spelled out: as a number in the text, and as an operand.
#define JAX_OPS_TEXT_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define JAX_OPS_TEXT_32 JAX_OPS_TEXT_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define JAX_OPS_TEXT_64 \
  JAX_OPS_TEXT_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define JAX_OPS_TEXT_128                                                             \
  JAX_OPS_TEXT_64                                                                    \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define JAX_OPS_TEXT_192                                                             \
  JAX_OPS_TEXT_128                                                                   \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define JAX_OPS_SUMS_8(i) "+f"(sum[i][0]), "+f"(sum[i][1]), "+f"(sum[i][2]), "+f"(sum[i][3])
#define JAX_OPS_SUMS_16(i) JAX_OPS_SUMS_8(i), JAX_OPS_SUMS_8(i + 1)
#define JAX_OPS_SUMS_32(i) JAX_OPS_SUMS_16(i), JAX_OPS_SUMS_16(i + 2)
#define JAX_OPS_SUMS_64(i) JAX_OPS_SUMS_32(i), JAX_OPS_SUMS_32(i + 4)
#define JAX_OPS_SUMS_128(i) JAX_OPS_SUMS_64(i), JAX_OPS_SUMS_64(i + 8)
#define JAX_OPS_SUMS_192(i) JAX_OPS_SUMS_128(i), JAX_OPS_SUMS_64(i + 16)
#define JAX_OPS_WGMMA_OF(kind, n, keep, operands, layout, ...)                                         \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " keep ", 0; wgmma.mma_async.sync.aligned.m64n" #n kind \
               " {" JAX_OPS_TEXT_##n "}, " operands ", p, 1, 1" layout "; }"                           \
               : JAX_OPS_SUMS_##n(0)                                                                   \
               : __VA_ARGS__)
#define JAX_OPS_WGMMA(n, keep, operands, layout, ...)                                   \
  if constexpr (8 * kBlocks == n && std::is_same_v<T, BFloat16>)                        \
    JAX_OPS_WGMMA_OF("k16.f32.bf16.bf16", n, keep, operands, ", " layout, __VA_ARGS__); \
  if constexpr (8 * kBlocks == n && std::is_same_v<T, Float16>)                         \
    JAX_OPS_WGMMA_OF("k16.f32.f16.f16", n, keep, operands, ", " layout, __VA_ARGS__);   \
  if constexpr (8 * kBlocks == n && std::is_same_v<T, Float8>)                          \
  JAX_OPS_WGMMA_OF("k32.f32.e4m3.e4m3", n, keep, operands, "", __VA_ARGS__)

// sum[64, n] += a[64, 16] * b[n, 16]^T for n = 8 * kBlocks, from shared memory. Without `accumulate` the sum
// starts from zero. With kTransposed, `b` lies as [16, n]. Float8 is 32 deep, in the same bytes and time, but
// cannot be transposed.
template <class T, bool kTransposed = false, int kBlocks>
__device__ inline void Wgmma(float (&sum)[kBlocks][4], uint64_t a, uint64_t b, bool accumulate) {
  static_assert(kBlocks == 2 || kBlocks == 4 || kBlocks == 8 || kBlocks == 16 || kBlocks == 24);
  const int keep = accumulate;
  JAX_OPS_WGMMA(16, "%10", "%8, %9", "0, %11", "l"(a), "l"(b), "r"(keep), "n"(+kTransposed));
  JAX_OPS_WGMMA(32, "%18", "%16, %17", "0, %19", "l"(a), "l"(b), "r"(keep), "n"(+kTransposed));
  JAX_OPS_WGMMA(64, "%34", "%32, %33", "0, %35", "l"(a), "l"(b), "r"(keep), "n"(+kTransposed));
  JAX_OPS_WGMMA(128, "%66", "%64, %65", "0, %67", "l"(a), "l"(b), "r"(keep), "n"(+kTransposed));
  JAX_OPS_WGMMA(192, "%98", "%96, %97", "0, %99", "l"(a), "l"(b), "r"(keep), "n"(+kTransposed));
}

// The same with `a` in registers, as for Mma.
template <class T, bool kTransposed = false, int kBlocks>
__device__ inline void Wgmma(float (&sum)[kBlocks][4], const uint32_t (&a)[4], uint64_t b) {
  static_assert(kBlocks == 2 || kBlocks == 4 || kBlocks == 8 || kBlocks == 16);
#define JAX_OPS_OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(+kTransposed)
  JAX_OPS_WGMMA(16, "1", "{%8, %9, %10, %11}, %12", "%13", JAX_OPS_OPERANDS);
  JAX_OPS_WGMMA(32, "1", "{%16, %17, %18, %19}, %20", "%21", JAX_OPS_OPERANDS);
  JAX_OPS_WGMMA(64, "1", "{%32, %33, %34, %35}, %36", "%37", JAX_OPS_OPERANDS);
  JAX_OPS_WGMMA(128, "1", "{%64, %65, %66, %67}, %68", "%69", JAX_OPS_OPERANDS);
#undef JAX_OPS_OPERANDS
}

}  // namespace jax_ops
