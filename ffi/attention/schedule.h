// The work list of the CUDA attention kernels: all rows of one side in tiles, the costliest first.
// It depends on the layout and the window alone, so one list serves all heads and layers.
//
// A tile *owns* its rows, and *visits* those of the other side. Queries visit keys; in the second pass of the
// gradient, keys visit queries.
#pragma once

#include "attention/layout.h"
#include "common/devices.h"

namespace jax_ops {

inline constexpr int kTileRows = 64;

struct alignas(16) Tile {
  int first_row, rows;      // at most kTileRows
  int index;                // of the first row in its sequence
  int position;             // of the first row among the other side's
  int first_other, others;  // the other side of the whole sequence
  // Tiles 2i and 2i + 1 of a sequence are a pair, which can share what it visits.
  int pair_rows;   // of both; equal to `rows` for a tile that is alone
  int is_padding;  // then it visits nothing, and its results are zeros

  HOST_DEVICE Range Visits(const Window& window) const { return window.Seen(position, rows, others); }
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

// `run_starts` is scratch for a layout with segments: an int for each row.
void Fill(const Cuda& cuda, const Schedule& schedule, const Layout& layout, const Window& window, bool by_key,
          int* run_starts);

}  // namespace jax_ops
