// The loops that most index ops come down to, for both platforms. An op supplies a HOST_DEVICE functor.
//
//   ForEach     body(i) for each i: fills from a function of the index, or updates single elements
//   GatherRows  out[row] = source[pick(row)], or a filler
//   UpdateRows  target[place(row)] = rows[row], touching nothing else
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

// One element to repeat: the one at `element` (in the device's memory) if that is set, otherwise `bits`.
struct Filler {
  int element_bytes = 1;
  uint64_t bits = 0;
  const void* element = nullptr;

  static Filler From(const Tensor& scalar) { return {scalar.element_bytes, 0, scalar.data}; }
  // The mark of a bad index: NaN in a float result and 0 in any other.
  static Filler Invalid(const Tensor& like) {
    const bool is_float =
        like.type == Type::kFloat32 || like.type == Type::kFloat16 || like.type == Type::kBFloat16;
    return {like.element_bytes, is_float ? ~uint64_t{0} >> (65 - 8 * like.element_bytes) : 0};
  }

  template <class Unit>
  HOST_DEVICE Unit Repeated() const {
    unsigned char bytes[sizeof(Unit)];
    for (int i = 0; i < static_cast<int>(sizeof(Unit)); ++i) {
      const int byte = i & (element_bytes - 1);
      bytes[i] = element ? static_cast<const unsigned char*>(element)[byte] : bits >> 8 * (byte & 7);
    }
    Unit unit;
    memcpy(&unit, bytes, sizeof(Unit));
    return unit;
  }
};

namespace internal {

struct Move {
  int64_t from, to;
};

struct RowCopy {
  const void* source;
  void* target;
  int64_t rows, row_bytes;
  Filler filler;
};

template <int kBytes>
struct alignas(kBytes) Unit {
  std::conditional_t < kBytes<4, unsigned char, uint32_t> parts[kBytes < 4 ? kBytes : kBytes / 4];
};

template <class Route>
void CopyRows(const Cpu& cpu, const RowCopy& copy, Route route) {
  if (copy.row_bytes == 0) return;
  const auto pattern = copy.filler.Repeated<Unit<16>>();
  cpu.ParallelFor(copy.rows, Cpu::Grain(copy.row_bytes / 4), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const Move move = route(row);
      if (move.to == kNoRow) continue;
      char* to = static_cast<char*>(copy.target) + move.to * copy.row_bytes;
      if (move.from != kNoRow) {
        std::memcpy(to, static_cast<const char*>(copy.source) + move.from * copy.row_bytes, copy.row_bytes);
        continue;
      }
      const int64_t whole = copy.row_bytes / 16 * 16;
      for (int64_t at = 0; at < whole; at += 16) std::memcpy(to + at, &pattern, 16);
      std::memcpy(to + whole, &pattern, copy.row_bytes - whole);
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

// A row is cut into pieces, and 2^lane_bits neighbouring threads move each piece.
template <class Unit, class Route>
__global__ void __launch_bounds__(kLoopThreads)
    CopyRowsKernel(RowCopy copy, int lane_bits, int64_t pieces, Route route) {
  const int lanes = 1 << lane_bits;
  const int64_t piece = GlobalThread() >> lane_bits, row = piece / pieces;
  if (row >= copy.rows) return;
  const Move move = route(row);
  if (move.to == kNoRow) return;

  const int64_t width = copy.row_bytes / sizeof(Unit);
  const int64_t first = (piece - row * pieces) * lanes * kUnitsInFlight + (threadIdx.x & (lanes - 1));
  Unit units[kUnitsInFlight];
  if (move.from == kNoRow) {
    for (Unit& unit : units) unit = copy.filler.Repeated<Unit>();
  } else {
    const Unit* from = static_cast<const Unit*>(copy.source) + move.from * width + first;
#pragma unroll
    for (int i = 0; i < kUnitsInFlight; ++i) {
      if (first + i * lanes < width) units[i] = from[i * lanes];
    }
  }
  Unit* to = static_cast<Unit*>(copy.target) + move.to * width + first;
#pragma unroll
  for (int i = 0; i < kUnitsInFlight; ++i) {
    if (first + i * lanes < width) to[i * lanes] = units[i];
  }
}

template <class Route>
void CopyRows(const Cuda& cuda, const RowCopy& copy, Route route) {
  if (copy.row_bytes == 0) return;
  const uint64_t bits =
      copy.row_bytes | reinterpret_cast<uintptr_t>(copy.source) | reinterpret_cast<uintptr_t>(copy.target);
  DispatchAtLeast<1, 2, 4, 8, 16>(uint64_t{1} << std::countr_zero(bits | 16), [&]<int kBytes> {
    const int64_t width = copy.row_bytes / kBytes;
    const int lane_bits = std::min<int>(5, std::bit_width<uint64_t>(CeilDiv(width, width > 8 ? 2 : 1) - 1));
    const int64_t pieces = CeilDiv(width, kUnitsInFlight << lane_bits);
    Launch(cuda, CopyRowsKernel<Unit<kBytes>, Route>,
           {CeilDiv(copy.rows * pieces << lane_bits, kLoopThreads), kLoopThreads}, copy, lane_bits, pieces,
           route);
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

// The first `row_axes` axes of `out` number its rows; `source` has rows of the same width.
template <class Device, class Pick>
void GatherRows(const Device& device, const Tensor& out, int row_axes, const Tensor& source, Pick pick,
                Filler filler = {}) {
  internal::CopyRows(device, {source.data, out.data, out.size(0, row_axes), out.bytes(row_axes), filler},
                     internal::Gathering<Pick>{pick});
}

// The first `row_axes` axes of `rows` number its rows; `target` has rows of the same width.
template <class Device, class Place>
void UpdateRows(const Device& device, const Tensor& target, const Tensor& rows, int row_axes, Place place) {
  internal::CopyRows(device, {rows.data, target.data, rows.size(0, row_axes), rows.bytes(row_axes), {}},
                     internal::Updating<Place>{place});
}

}  // namespace jax_ops
