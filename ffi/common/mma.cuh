// The sm_80 tensor-core toolkit: asynchronous copies, swizzled tiles, ldmatrix and mma.
//
// In an m16n8 accumulator, a lane holds rows lane / 4 (elements 0, 1) and lane / 4 + 8 (elements 2, 3) of
// columns 2 * (lane % 4) and the next.
#pragma once

#include "common/pack.cuh"

namespace jax_ops {

__device__ inline uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Swizzled tiles need 1024-byte alignment, which dynamic shared memory has in a kernel with no static one.
template <class Storage>
__device__ inline Storage* SharedStorage() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return reinterpret_cast<Storage*>(dynamic_shared);
}

// Copies 16 bytes to shared memory; where `real` is false it reads nothing and writes zeros.
__device__ inline void CopyAsync(uint32_t to, const void* from, bool real = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(real ? 16 : 0)
               : "memory");
}

// The same for 4 bytes.
__device__ inline void CopyWordAsync(uint32_t to, const void* from, bool real) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(real ? 4 : 0)
               : "memory");
}

__device__ inline void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPendingGroups = 0>
__device__ inline void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPendingGroups) : "memory");
}

// The byte offset of a 16-byte chunk in a tile of kColumns 16-bit values a row, such that the same chunk of
// eight neighbouring rows covers all banks. Up to 64 columns this is also TMA's and wgmma's swizzle.
template <int kColumns>
__device__ inline uint32_t Swizzled(int row, int chunk) {
  static_assert(kColumns == 16 || kColumns == 32 || kColumns % 64 == 0);
  constexpr int kChunks = kColumns < 64 ? kColumns / 8 : 8;
  return row * kColumns * 2 + (chunk ^ row / (8 / kChunks) % kChunks) * 16;
}

// Lanes 8i to 8i + 7 give the row addresses of the 8x8 matrix that lands in fragment[i].
__device__ inline void LoadMatrices(uint32_t (&fragment)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(address)
               : "memory");
}

__device__ inline void LoadMatricesTransposed(uint32_t (&fragment)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(address)
               : "memory");
}

// sum[16, 8] += a[16, 16] * b[16, 8]
template <class T>
__device__ inline void Mma(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define JAX_OPS_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, BFloat16>) {
    JAX_OPS_MMA("bf16");
  } else {
    JAX_OPS_MMA("f16");
  }
#undef JAX_OPS_MMA
}

inline constexpr float kLog2E = 1.4426950408889634f;

__device__ inline float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float Tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace jax_ops
