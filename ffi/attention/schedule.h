// The work list of the CUDA attention kernels: every 64 queries that exist, the costliest first.
// It depends on the offsets alone, so one list serves all heads and layers.
#pragma once

#include "common/devices.h"
#include "common/offsets.h"

namespace jax_ops {

inline constexpr int kTileRows = 64;  // queries to a tile, and keys to a step

struct alignas(16) Tile {
  int first_query, queries;  // packed rows; at most kTileRows
  int first_key, keys;       // the whole sequence's
  int position;              // of the first query among the keys
  // Tiles 2i and 2i + 1 of a sequence are a couple, which can share its loads of keys and values.
  int couple_queries;  // of both; equal to `queries` for a tile that is alone
  int is_second;

  HOST_DEVICE int VisibleKeys(bool causal) const {
    return causal ? Clamp(position + queries, 0, keys) : keys;
  }
};

struct Schedule {
  int* count;  // takes the place of a first tile
  Tile* tiles;
  int capacity;

  explicit Schedule(const Tensor& buffer)
      : count(buffer.as<int>()), tiles(static_cast<Tile*>(buffer.data) + 1), capacity(buffer.dim(0) - 1) {
    Require(buffer.bytes(1) == sizeof(Tile), "the schedule has the wrong shape");
  }
};

void Fill(const Cuda& cuda, const Schedule& schedule, const Offsets& queries, const Offsets& keys);

}  // namespace jax_ops
