// Loading and multiplying shared tiles on sm_80, in a block of four warps.
#pragma once

#include "attention/shared_tile.cuh"
#include "common/launch.cuh"

namespace jax_ops {

inline constexpr int kMmaThreads = 128;
// Larger heads spend their time on the products, so an instance for plain scores would gain them little.
inline constexpr int kLargestPlainMmaHead = 64;

// For heads that cp.async cannot read, because they do not start on a multiple of 16 bytes.
template <int kRows, int kSize>
__device__ __noinline__ void CopyElements(SharedTile<kRows, kSize>& tile, const uint16_t* source,
                                          int64_t row_stride, int rows, int columns) {
#pragma unroll 8
  for (int i = threadIdx.x; i < kRows * kSize; i += kMmaThreads) {
    const int row = i / kSize, column = i % kSize;
    tile.template at<uint16_t>(row, column / 8)[column % 8] =
        row < rows && column < columns ? __ldg(source + row * row_stride + column) : 0;
  }
}

// Rows from `rows` on become zeros, so that what lies after a sequence never enters a product.
template <int kRows, int kSize>
__device__ inline void CopyTile(SharedTile<kRows, kSize>& tile, const Heads& from, int first_row, int rows,
                                int head) {
  const uint16_t* origin = from.at<uint16_t>(first_row, head);
  if (!from.is_aligned) return CopyElements(tile, origin, from.row_stride, rows, from.head_size);
  constexpr int kChunks = kSize / 8, kRowsAtOnce = kMmaThreads / kChunks;
  const int chunk = threadIdx.x % kChunks, first = threadIdx.x / kChunks;
  const int real_rows = 8 * chunk < from.head_size ? rows : 0;
  const uint16_t* source = origin + first * from.row_stride + 8 * chunk;
#pragma unroll
  for (int i = 0; i < kRows; i += kRowsAtOnce, source += kRowsAtOnce * from.row_stride)
    CopyAsync(tile.address(first + i, chunk), source, first + i < real_rows);
}

// products = the warp's 16 rows of `own` times visited^T
template <class T, int kRows, int kSize>
__device__ inline void MultiplyWithMma(Fragment<kRows / 8>& products, const SharedTile<kTileRows, kSize>& own,
                                       const SharedTile<kRows, kSize>& visited) {
  const int lane = threadIdx.x % 32;
  ForEachElement<kRows / 8>([&](Element e) { e.of(products) = 0; });
#pragma unroll
  for (int k = 0; k < kSize / 16; ++k) {
    uint32_t a[4];
    LoadMatrices(a, own.address(threadIdx.x / 32 * 16 + lane % 16, 2 * k + lane / 16));
#pragma unroll
    for (int n = 0; n < kRows / 16; ++n) {
      uint32_t b[4];
      LoadMatrices(b, visited.address(16 * n + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
      Mma<T>(products[2 * n], a, b[0], b[1]);
      Mma<T>(products[2 * n + 1], a, b[2], b[3]);
    }
  }
}

// sums += factors times the columns of `visited` from `first_column` on, which starts a panel
template <class T, int kBlocks, int kRows, int kSize>
__device__ inline void AccumulateWithMma(Fragment<kBlocks>& sums, const Factors<kRows / 8>& factors,
                                         const SharedTile<kRows, kSize>& visited, int first_column = 0) {
  const int lane = threadIdx.x % 32, skipped = first_column / visited.kPanelColumns * visited.kPanelBytes;
#pragma unroll
  for (int k = 0; k < kRows / 16; ++k) {
#pragma unroll
    for (int n = 0; n < kBlocks / 2; ++n) {
      uint32_t b[4];
      LoadMatricesTransposed(b, skipped + visited.address(16 * k + lane % 16, 2 * n + lane / 16));
      Mma<T>(sums[2 * n], factors[k], b[0], b[1]);
      Mma<T>(sums[2 * n + 1], factors[k], b[2], b[3]);
    }
  }
}

}  // namespace jax_ops
