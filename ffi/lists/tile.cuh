// Swizzled tiles of 16-bit values in shared memory, for matrices of any size and alignment.
#pragma once

#include "common/mma.cuh"
#include "lists/table.cuh"

namespace jax_ops {

// What is left of a row-major matrix from some element on.
template <class T>
struct Corner {
  T* data;
  int stride, rows, columns;

  __device__ Corner From(int row, int column) const {
    return {data + int64_t{row} * stride + column, stride, rows - row, columns - column};
  }
  __device__ bool HasVectors() const { return (AddressBits(data) | 2 * stride) % 16 == 0; }
};

// Matrix `index` of an array [..., rows, columns].
template <class T, class Void>
__device__ Corner<T> Matrix(Void* array, int64_t index, int rows, int columns) {
  return {static_cast<T*>(array) + index * rows * columns, columns, rows, columns};
}

template <int kRows, int kColumns, int kThreads>
struct Tile {
  static constexpr int kBytes = kRows * kColumns * 2;
  char* data;

  __device__ uint32_t Address(int row, int chunk) const {
    return SharedAddress(data) + Swizzled<kColumns>(row, chunk);
  }
  __device__ uint32_t& Pair(int row, int column) const {
    return *reinterpret_cast<uint32_t*>(data + Swizzled<kColumns>(row, column / 8) + column % 8 * 2);
  }

  // Starts to fill the tile, with zeros outside the matrix and in rows that are not wanted(row). It is ready
  // after AwaitCopies and a barrier.
  template <class Wanted>
  __device__ void Fill(Corner<const uint16_t> from, Wanted wanted) const {
    if (from.HasVectors()) {
      ForEach<8>(from, [&](int, int row, int column, const uint16_t* at) {
        const bool real = row < from.rows && column < from.columns && wanted(row);
        CopyAsync(Address(row, column / 8), real ? at : from.data, real);
      });
      return;
    }
    // cp.async cannot shift, so unaligned rows go through registers, with all loads in flight at once.
    uint16_t halves[kRows * kColumns / 2 / kThreads][2];
    ForEach<2>(from, [&](int step, int row, int column, const uint16_t* at) {
      const bool real = row < from.rows && wanted(row);
      halves[step][0] = real && column < from.columns ? __ldg(at) : 0;
      halves[step][1] = real && column + 1 < from.columns ? __ldg(at + 1) : 0;
    });
    ForEach<2>(from, [&](int step, int row, int column, const uint16_t*) {
      Pair(row, column) = halves[step][0] | uint32_t{halves[step][1]} << 16;
    });
  }
  __device__ void Fill(Corner<const uint16_t> from) const {
    Fill(from, [](int) { return true; });
  }

  // Rounds an m16n8 accumulator into the tile, scaling its upper and lower eight rows.
  template <class T>
  __device__ void Put(int row, int column, const float (&sums)[4], float upper, float lower) const {
    row += threadIdx.x % 32 / 4, column += threadIdx.x % 4 * 2;
    Pair(row, column) = PackPair<T>(sums[0] * upper, sums[1] * upper);
    Pair(row + 8, column) = PackPair<T>(sums[2] * lower, sums[3] * lower);
  }

  __device__ void Write(Corner<uint16_t> to) const {
    if (to.HasVectors()) {
      ForEach<8>(to, [&](int, int row, int column, uint16_t* at) {
        if (row >= to.rows || column >= to.columns) return;
        *reinterpret_cast<uint4*>(at) = *reinterpret_cast<const uint4*>(&Pair(row, column));
      });
      return;
    }
#pragma unroll 4
    for (unsigned at = threadIdx.x; at < min(kRows, to.rows) * kColumns; at += kThreads) {
      const int row = at / kColumns, column = at % kColumns;
      if (column < to.columns) *to.From(row, column).data = Pair(row, column & ~1) >> column % 2 * 16;
    }
  }

  // The 16x16 square at (row, column) as the left operand of an Mma.
  __device__ void LoadLeft(uint32_t (&a)[4], int row, int column) const {
    const int lane = threadIdx.x % 32;
    LoadMatrices(a, Address(row + lane % 16, column / 8 + lane / 16));
  }
  // The same square as the right operands of two, (b[0], b[1]) and (b[2], b[3]), where rows are the depth.
  __device__ void LoadRight(uint32_t (&b)[4], int row, int column) const {
    const int lane = threadIdx.x % 32;
    LoadMatricesTransposed(b, Address(row + lane % 16, column / 8 + lane / 16));
  }
  // Likewise where columns are the depth.
  __device__ void LoadRightTransposed(uint32_t (&b)[4], int row, int column) const {
    const int lane = threadIdx.x % 32;
    LoadMatrices(b, Address(row + lane % 8 + lane / 16 * 8, column / 8 + lane / 8 % 2));
  }

 private:
  // Calls visit(step, row, column, address) for this thread's runs of kRun elements.
  template <int kRun, class T, class Visit>
  __device__ static void ForEach(Corner<T> matrix, Visit visit) {
    constexpr int kAcross = kColumns / kRun, kDown = kThreads / kAcross;
    const int row = threadIdx.x % kThreads / kAcross, column = threadIdx.x % kAcross * kRun;
    T* at = matrix.From(row, column).data;
#pragma unroll
    for (int step = 0; step < kRows / kDown; ++step, at += int64_t{kDown} * matrix.stride) {
      visit(step, row + step * kDown, column, at);
    }
  }
};

}  // namespace jax_ops
