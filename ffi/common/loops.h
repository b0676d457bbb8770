// The loops that most index ops come down to, for both platforms. An op supplies a HOST_DEVICE functor.
//
//   ForEach     body(i) for each i: fills from a function of the index, or updates single elements
//   GatherRows  out[row] = source[pick(row)], or a filler
//   UpdateRows  target[place(row)] = rows[row], touching nothing else
//   MoveRows    the general form of those two: route(i) names both ends of each copy
//
// sum_rows.h, fill_spans.h and scan.h hold three more.
#pragma once

#include <cstring>

#include "common/devices.h"
#include "common/tensor.h"

#ifdef __CUDACC__
#include "common/launch.cuh"
#endif

namespace jax_ops {

// What a functor returns in place of a row: GatherRows writes its filler there, and UpdateRows skips it.
inline constexpr int64_t kNoRow = -1;
// What it returns for an id outside its table: the row is filled with NaN, or with 0 if it holds integers.
inline constexpr int64_t kBadRow = -2;

HOST_DEVICE inline int64_t CheckedRow(int64_t id, int64_t rows) {
  return 0 <= id && id < rows ? id : kBadRow;
}

// Splits an index by multiplying with a reciprocal. A GPU has no integer divider, and a few `/` for each
// 16 bytes would make a copy wait for arithmetic.
class Divider {
 public:
  struct Parts {
    int64_t quotient, remainder;
  };

  explicit Divider(int64_t divisor)
      : divisor_(divisor), reciprocal_(~uint64_t{0} / (divisor ? divisor : 1)) {}

  HOST_DEVICE Parts operator()(int64_t index) const {
#ifdef __CUDA_ARCH__
    const int64_t estimate = __umul64hi(index, reciprocal_);
#else
    const int64_t estimate = static_cast<__uint128_t>(index) * reciprocal_ >> 64;
#endif
    const int64_t rest = index - estimate * divisor_;  // the estimate is at most one too small
    return rest < divisor_ ? Parts{estimate, rest} : Parts{estimate + 1, rest - divisor_};
  }

 private:
  int64_t divisor_;
  uint64_t reciprocal_;
};

// What to repeat: the element at `element` (in the device's memory) if that is set, otherwise one byte.
struct Filler {
  uint8_t byte = 0;
  int element_bytes = 1;
  const void* element = nullptr;

  static Filler From(const Tensor& scalar) { return {0, scalar.element_bytes, scalar.data}; }

  template <class Unit>
  HOST_DEVICE Unit Repeated() const {
    uint64_t low = (element ? Read<uint8_t>() : byte) * 0x0101010101010101u;
    if (element_bytes == 2) low = Read<uint16_t>() * 0x0001000100010001u;
    if (element_bytes == 4) low = Read<uint32_t>() * 0x0000000100000001u;
    if (element_bytes >= 8) low = Read<uint64_t>();
    const uint64_t words[] = {low, element_bytes == 16 ? Read<uint64_t>(1) : low};
    Unit unit;
    memcpy(&unit, words, sizeof(Unit));
    return unit;
  }

 private:
  template <class Word>
  HOST_DEVICE uint64_t Read(int index = 0) const {
    return static_cast<const Word*>(element)[index];
  }
};

// One row to copy. `from` may be kNoRow or kBadRow; a `to` of kNoRow skips the copy.
struct Move {
  int64_t from, to;
};

namespace internal {

struct RowCopy {
  const void* source;
  void* target;
  int64_t rows, row_bytes;
  Filler filler, bad;
};

template <int kBytes>
struct alignas(kBytes) Unit {
  std::conditional_t<(kBytes < 4), unsigned char, uint32_t> parts[kBytes < 4 ? kBytes : kBytes / 4];
};

inline void Repeat(char* to, int64_t bytes, const Filler& filler) {
  const auto pattern = filler.Repeated<Unit<16>>();
  const int64_t whole = bytes / 16 * 16;
  for (int64_t at = 0; at < whole; at += 16) std::memcpy(to + at, &pattern, 16);
  std::memcpy(to + whole, &pattern, bytes - whole);
}

template <class Route>
void CopyRows(const Cpu& cpu, const RowCopy& copy, Route route) {
  cpu.ParallelFor(copy.rows, Cpu::Grain(copy.row_bytes / 4), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const Move move = route(row);
      if (move.to == kNoRow) continue;
      char* to = static_cast<char*>(copy.target) + move.to * copy.row_bytes;
      if (move.from >= 0) {
        std::memcpy(to, static_cast<const char*>(copy.source) + move.from * copy.row_bytes, copy.row_bytes);
      } else {
        Repeat(to, copy.row_bytes, move.from == kNoRow ? copy.filler : copy.bad);
      }
    }
  });
}

#ifdef __CUDACC__
inline constexpr int kLoopThreads = 256;
inline constexpr int kUnitsInFlight = 4;

template <class Body>
__global__ void __launch_bounds__(kLoopThreads) ForEachKernel(int64_t count, Body body) {
  if (GlobalThread() < count) body(GlobalThread());
}

// Shares out rows of `width` units: a row is cut into pieces, and up to a warp of threads takes each piece.
class RowPieces {
 public:
  // One thread's units. A thread past the last row has none.
  struct Share {
    int64_t row, first;
    int step, reach;

    __device__ explicit operator bool() const { return reach > 0; }
    // Calls body(i, column) for each unit. After unrolling, i can index registers.
    template <class Body>
    __device__ void Each(Body body) const {
#pragma unroll
      for (int i = 0; i < kUnitsInFlight; ++i) {
        if (i * step < reach) body(i, first + i * step);
      }
    }
  };

  RowPieces(int64_t rows, int64_t width)
      : rows_(rows),
        width_(width),
        lane_bits_(std::min<int>(5, std::bit_width<uint64_t>(CeilDiv(width, width > 8 ? 2 : 1) - 1))),
        by_pieces_(pieces()) {}

  Grid grid() const { return {CeilDiv(rows_ * pieces() << lane_bits_, kLoopThreads), kLoopThreads}; }

  __device__ Share Mine() const {
    const int lanes = 1 << lane_bits_, span = lanes * kUnitsInFlight;
    const auto [row, piece] = by_pieces_(GlobalThread() >> lane_bits_);
    const int64_t first = piece * span + (threadIdx.x & (lanes - 1));
    return {row, first, lanes, row < rows_ ? static_cast<int>(min(width_ - first, int64_t{span})) : 0};
  }

 private:
  int64_t pieces() const { return CeilDiv(width_, kUnitsInFlight << lane_bits_); }

  int64_t rows_, width_;
  int lane_bits_;
  Divider by_pieces_;
};

// Calls body.template operator()<Unit>() with the widest unit that divides the rows and both addresses.
template <class Body>
void DispatchUnit(int64_t row_bytes, const void* source, const void* target, Body body) {
  const uint64_t bits = row_bytes | reinterpret_cast<uintptr_t>(source) | reinterpret_cast<uintptr_t>(target);
  DispatchAtLeast<1, 2, 4, 8, 16>(uint64_t{1} << std::countr_zero(bits | 16),
                                  [&]<int kBytes> { body.template operator()<Unit<kBytes>>(); });
}

template <class Unit, class Route>
__global__ void __launch_bounds__(kLoopThreads) CopyRowsKernel(RowCopy copy, RowPieces pieces, Route route) {
  const auto share = pieces.Mine();
  if (!share) return;
  const Move move = route(share.row);
  if (move.to == kNoRow) return;

  const int64_t width = static_cast<uint64_t>(copy.row_bytes) / sizeof(Unit);
  Unit* to = static_cast<Unit*>(copy.target) + move.to * width;
  if (move.from >= 0) {
    const Unit* from = static_cast<const Unit*>(copy.source) + move.from * width;
    Unit units[kUnitsInFlight];
    share.Each([&](int i, int64_t column) { units[i] = from[column]; });
    share.Each([&](int i, int64_t column) { to[column] = units[i]; });
  } else {
    const Unit unit = move.from == kNoRow ? copy.filler.Repeated<Unit>() : copy.bad.Repeated<Unit>();
    share.Each([&](int, int64_t column) { to[column] = unit; });
  }
}

template <class Route>
void CopyRows(const Cuda& cuda, const RowCopy& copy, Route route) {
  DispatchUnit(copy.row_bytes, copy.source, copy.target, [&]<class Unit> {
    const RowPieces pieces(copy.rows, copy.row_bytes / sizeof(Unit));
    Launch(cuda, CopyRowsKernel<Unit, Route>, pieces.grid(), copy, pieces, route);
  });
}
#endif

template <class Pick>
struct Gathering {
  Pick pick;
  HOST_DEVICE Move operator()(int64_t row) const { return {pick(row), row}; }
};

template <class Place>
struct Updating {
  Place place;
  HOST_DEVICE Move operator()(int64_t row) const { return {row, place(row)}; }
};

}  // namespace internal

template <class Body>
void ForEach(const Cpu& cpu, int64_t count, Body body) {
  cpu.ParallelFor(count, Cpu::Grain(1), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i);
  });
}

#ifdef __CUDACC__
template <class Body>
void ForEach(const Cuda& cuda, int64_t count, Body body) {
  using namespace internal;
  Launch(cuda, ForEachKernel<Body>, {CeilDiv(count, kLoopThreads), kLoopThreads}, count, body);
}
#endif

// Makes the copies route(0) to route(count - 1), between buffers that are seen as rows of `width` elements.
template <class Device, class Route>
void MoveRows(const Device& device, const Tensor& target, const Tensor& source, int64_t count, int64_t width,
              Route route, Filler filler = {}) {
  if (width == 0) return;
  const bool is_float =
      target.type != Type::kInt32 && target.type != Type::kBool && target.type != Type::kOther;
  const Filler bad{static_cast<uint8_t>(is_float ? 0xff : 0)};  // all ones is a NaN in every float type
  internal::CopyRows(device, {source.data, target.data, count, width * target.element_bytes, filler, bad},
                     route);
}

// The first `row_axes` axes of `out` number its rows; `source` has rows of the same width.
template <class Device, class Pick>
void GatherRows(const Device& device, const Tensor& out, int row_axes, const Tensor& source, Pick pick,
                Filler filler = {}) {
  MoveRows(device, out, source, out.size(0, row_axes), out.size(row_axes), internal::Gathering<Pick>{pick},
           filler);
}

// The first `row_axes` axes of `rows` number its rows; `target` has rows of the same width.
template <class Device, class Place>
void UpdateRows(const Device& device, const Tensor& target, const Tensor& rows, int row_axes, Place place) {
  MoveRows(device, target, rows, rows.size(0, row_axes), rows.size(row_axes),
           internal::Updating<Place>{place});
}

}  // namespace jax_ops
