// Rows of a head in shared memory, padded with zeros to kSize columns.
#pragma once

#include "attention/fragment.cuh"
#include "common/float8.cuh"
#include "common/reduce.cuh"

namespace jax_ops {

// Cut into swizzled panels of up to 64 columns, which is what TMA writes and wgmma reads.
template <int kRowCount, int kSize>
struct SharedTile {
  static constexpr int kRows = kRowCount, kPanelColumns = kSize < 64 ? kSize : 64,
                       kPanels = kSize / kPanelColumns;
  static constexpr int kRowBytes = 2 * kPanelColumns, kPanelBytes = kRows * kRowBytes;

  alignas(1024) char bytes[kPanels * kPanelBytes];

  // The offset of columns 8 * chunk to 8 * chunk + 7.
  __device__ static uint32_t Offset(int row, unsigned chunk) {
    constexpr int kChunks = kPanelColumns / 8;
    return chunk / kChunks * kPanelBytes + Swizzled<kPanelColumns>(row, chunk % kChunks);
  }
  __device__ uint32_t address(int row, int chunk) const { return SharedAddress(bytes) + Offset(row, chunk); }
  template <class Value>
  __device__ Value* at(int row, int chunk) {
    return reinterpret_cast<Value*>(bytes + Offset(row, chunk));
  }
};

// Some of a tile's rows in global memory.
struct Destination {
  int first_row, rows, head;
  int first_column = 0;
};

// Writes a warp's 16 rows, each times its factor. They pass through the warp's rows of `staging`, so that
// global memory sees whole rows of a head. Columns past the head's end stay as they are in both.
template <class T, bool kMayBeUnaligned, bool kMayBeFloat8 = false, int kBlocks, int kSize>
__device__ inline void StoreRows(const Fragment<kBlocks>& values, float2 factors,
                                 SharedTile<kTileRows, kSize>& staging, const Heads& heads,
                                 const Destination& to) {
  const int first_chunk = to.first_column / 8, columns = heads.head_size - to.first_column;
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    if (kSize > 128 && block % 8 == 0 && 8 * block >= columns) break;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float factor = half ? factors.y : factors.x;
      staging.template at<uint32_t>(FragmentRow(half), first_chunk + block)[threadIdx.x % 4] =
          PackPair<T>(values[block][2 * half] * factor, values[block][2 * half + 1] * factor);
    }
  }
  __syncwarp();
  constexpr int kRowsAtOnce = 32 / kBlocks;
  const int lane = threadIdx.x % 32, warp_row = threadIdx.x % 128 / 32 * 16;
  if (kMayBeUnaligned && !heads.is_aligned) {
    for (int row = warp_row; row < min(warp_row + 16, to.rows); ++row) {
      T* target = heads.at<T>(to.first_row + row, to.head) + to.first_column;
      for (int column = lane; column < min(8 * kBlocks, columns); column += 32)
        target[column] = staging.template at<T>(row, first_chunk + column / 8)[column % 8];
    }
  } else if (const int chunk = lane % kBlocks; 8 * chunk < columns) {
    const int row = warp_row + lane / kBlocks;
    const auto store = [&]<class Out> {
      Out* target = heads.at<Out>(to.first_row + row, to.head) + to.first_column + 8 * chunk;
#pragma unroll
      for (int step = 0; step < 16; step += kRowsAtOnce) {
        const uint4 eight = *staging.template at<uint4>(row + step, first_chunk + chunk);
        if constexpr (std::is_same_v<Out, Float8>) {
          const Pack<T, 8> values{eight.x, eight.y, eight.z, eight.w};
          if (row + step < to.rows) StoreEight(target + step * heads.row_stride, values);
        } else {
          if (row + step < to.rows) StorePastL1(target + step * heads.row_stride, eight);
        }
      }
    };
    kMayBeFloat8&& heads.buffer.type == Type::kFloat8 ? store.template operator()<Float8>()
                                                      : store.template operator()<T>();
  }
  __syncwarp();
}

// The dot products of this thread's two rows in both tiles. The four lanes that hold a row share the work.
template <class T, int kSize>
__device__ inline float2 RowProducts(SharedTile<kTileRows, kSize>& a, SharedTile<kTileRows, kSize>& b) {
  float sums[2] = {};
#pragma unroll
  for (int i = 0; i < kSize / 16; ++i) {
    const int row = FragmentRow(i % 2),
              chunk = threadIdx.x % 4 * (kSize == 32 ? 1 : 2) + i / 2 % 2 + i / 4 * 8;
    const auto left = LoadPack<8>(a.template at<T>(row, chunk)),
               right = LoadPack<8>(b.template at<T>(row, chunk));
#pragma unroll
    for (int j = 0; j < 8; ++j) sums[i % 2] += left[j] * right[j];
  }
  return {Sum<4>(sums[0]), Sum<4>(sums[1])};
}

}  // namespace jax_ops
