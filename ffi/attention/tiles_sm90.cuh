// Loading shared tiles with TMA, and multiplying them with wgmma.
#pragma once

#include "attention/shared_tile.cuh"
#include "common/hopper.cuh"

namespace jax_ops {

// A sequence's last tile must read as zeros past its end, but TMA only fills in past the end of an axis. So
// the map has two row axes of the same stride: a tile's rows, and the row at which that tile ends. Its origin
// lies before the buffer, and TMA reads there if a box is wholly outside: never load such a box.
template <class Tile>
CUtensorMap TileMap(const Heads& from, int heads, int64_t rows) {
  return TensorMap(from.at<uint16_t>(-Tile::kRows, 0), {{from.head_size, 1, Tile::kPanelColumns},
                                                        {heads, from.head_size, 1},
                                                        {Tile::kRows, from.row_stride, Tile::kRows},
                                                        {rows + 1, from.row_stride, 1}});
}

// The panels that hold any of a head. The others are never loaded: see ClearUnloadedPanels.
template <int kSize>
__device__ inline int LoadedPanels(int head_size) {
  return kSize > 128 ? CeilDiv(head_size, 64) : CeilDiv(kSize, 64);
}

template <int kRows, int kSize>
__device__ inline int LoadedBytes(const SharedTile<kRows, kSize>& tile, int head_size) {
  return LoadedPanels<kSize>(head_size) * tile.kPanelBytes;
}

// Called by the whole block, before a barrier.
template <int kSize, class Tiles>
__device__ inline void ClearUnloadedPanels(Tiles& tiles, int head_size) {
  if (64 * LoadedPanels<kSize>(head_size) >= kSize) return;
  for (int i = threadIdx.x; i < sizeof(Tiles) / sizeof(uint4); i += blockDim.x)
    reinterpret_cast<uint4*>(&tiles)[i] = {};
  FenceBeforeAsyncAccess();
}

template <int kRows, int kSize>
__device__ inline void LoadTile(SharedTile<kRows, kSize>& tile, const CUtensorMap& map, Barrier& full,
                                int first_row, int rows, int head, int head_size,
                                Eviction eviction = Eviction::kNormal) {
  rows = min(rows, kRows);
#pragma unroll
  for (int panel = 0; panel < tile.kPanels; ++panel) {
    if (panel >= LoadedPanels<kSize>(head_size)) break;
    LoadBox(tile.bytes + panel * tile.kPanelBytes, map, full,
            int4{64 * panel, head, kRows - rows, first_row + rows}, eviction);
  }
}

// Starts products = own * visited^T, as one group.
template <class T, int kRows, int kSize>
__device__ inline void StartMultiplying(Fragment<kRows / 8>& products,
                                        const SharedTile<kTileRows, kSize>& own,
                                        const SharedTile<kRows, kSize>& visited) {
  constexpr int kRowBytes = SharedTile<kRows, kSize>::kRowBytes;
  const uint64_t a = Descriptor<kRowBytes>(&own), b = Descriptor<kRowBytes>(&visited);
  BeginProducts();
#pragma unroll
  for (int k = 0; k < kSize / 16; ++k)
    Wgmma<T>(products, a + own.Offset(0, 2 * k) / 16, b + visited.Offset(0, 2 * k) / 16, k > 0);
  CommitProducts();
}

// Starts sums += factors times `visited` from `first_column` and `first_row` on, as one group.
template <class T, int kBlocks, int kDepth, int kRows, int kSize>
__device__ inline void StartAccumulating(Fragment<kBlocks>& sums, uint32_t (&factors)[kDepth][4],
                                         const SharedTile<kRows, kSize>& visited, int first_column = 0,
                                         int first_row = 0) {
  using Tile = SharedTile<kRows, kSize>;
  constexpr int kAtOnce = kBlocks < 16 ? kBlocks : 16;
  const uint64_t b =
      Descriptor<Tile::kRowBytes, Tile::kPanelBytes>(visited.bytes + Tile::Offset(0, first_column / 8));
  BeginProducts(sums, factors);
#pragma unroll
  for (int k = 0; k < kDepth; ++k) {
#pragma unroll
    for (int block = 0; block < kBlocks; block += kAtOnce)
      Wgmma<T, true>(Part<kAtOnce>(sums, block), factors[k],
                     b + Tile::Offset(first_row + 16 * k, block) / 16);
  }
  CommitProducts();
}

}  // namespace jax_ops
