// Strided copies of a list, and the transposition that splitting or joining along the last axis comes down
// to.
#include "lists/table.cuh"

namespace jax_ops {
namespace {

constexpr int kThreads = 256, kInFlight = 4;
constexpr int kBlockBytes = kThreads * kInFlight * 16;

template <class Unit>
__device__ void CopyBlock(const CopyMember& copy, CopyMember::Window window, int64_t begin) {
  const int64_t end = min(begin + kBlockBytes, copy.rows * window.width);
  for (int64_t at = begin + threadIdx.x * sizeof(Unit); at < end; at += kThreads * kInFlight * sizeof(Unit)) {
    Unit units[kInFlight];
    int64_t places[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t byte = at + i * kThreads * sizeof(Unit), row = byte / window.width,
                    column = byte - row * window.width;
      places[i] = byte < end ? row * copy.to_stride + window.offset + column : -1;
      if (byte < end)
        units[i] = __ldg(reinterpret_cast<const Unit*>(copy.from + row * copy.from_stride + column));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (places[i] >= 0) *reinterpret_cast<Unit*>(copy.to + places[i]) = units[i];
    }
  }
}

// The widest unit that a member allows depends on its start, which only the device knows.
__global__ void __launch_bounds__(kThreads) CopyKernel(const __grid_constant__ Table<CopyMember> table) {
  const auto [copy, block] = table.Find();
  const auto window = copy.window();
  const int64_t begin = int64_t{block} * kBlockBytes;
  const uint64_t bits =
      AddressBits(copy.from, copy.to) | window.offset | window.width | copy.from_stride | copy.to_stride;
  if (bits % 16 == 0) return CopyBlock<uint4>(copy, window, begin);
  if (bits % 4 == 0) return CopyBlock<uint32_t>(copy, window, begin);
  if (bits % 2 == 0) return CopyBlock<uint16_t>(copy, window, begin);
  CopyBlock<uint8_t>(copy, window, begin);
}

// Up to kMembersInLaunch parts of an Interleaving whose width is one unit.
struct Columns {
  char* whole;  // at the first of these parts
  int64_t rows, stride;
  int count;
  char* parts[kMembersInLaunch];
};

constexpr int kTileUnits = 4096, kMaxTileParts = 64;

// A block moves kParts parts of kTileUnits / kParts rows through shared memory, so both sides see whole
// lines.
template <class Unit, int kParts, bool kSplits>
__global__ void __launch_bounds__(kThreads) TransposeKernel(const __grid_constant__ Columns op) {
  constexpr int kRows = kTileUnits / kParts, kSteps = kTileUnits / kThreads;
  constexpr int kPadding = std::max<int>(1, 4 / sizeof(Unit)) * std::max(1, 32 / kParts);
  __shared__ Unit tile[kParts][kRows + kPadding];
  const int across = CeilDiv(op.count, kParts), first_part = blockIdx.x % across * kParts;
  const int64_t first_row = int64_t{blockIdx.x / across} * kRows;
  const int parts = min(kParts, op.count - first_part), rows = min(int64_t{kRows}, op.rows - first_row);
  Unit* whole = reinterpret_cast<Unit*>(op.whole) + first_row * op.stride + first_part;

  // Calls move(step, real, global, shared) for this thread's units, in the order of the whole array or of the
  // parts.
  const auto for_each = [&](bool in_whole, auto move) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const unsigned at = step * kThreads + threadIdx.x % kThreads;
      const int part = in_whole ? at % kParts : at / kRows, row = in_whole ? at / kParts : at % kRows;
      Unit* global = in_whole ? whole + row * op.stride + part
                              : reinterpret_cast<Unit*>(op.parts[first_part + part]) + first_row + row;
      move(step, part < parts && row < rows, global, tile[part][row]);
    }
  };
  Unit units[kSteps];
  for_each(kSplits,
           [&](int step, bool real, Unit* global, Unit&) { units[step] = real ? __ldg(global) : Unit{}; });
  for_each(kSplits, [&](int step, bool, Unit*, Unit& shared) { shared = units[step]; });
  __syncthreads();
  for_each(!kSplits, [&](int, bool real, Unit* global, Unit& shared) {
    if (real) *global = shared;
  });
}

template <class Unit>
void Transpose(const Cuda& cuda, const Interleaving& op) {
  const int64_t total = std::ssize(op.parts);
  for (int64_t first = 0; first < total; first += kMembersInLaunch) {
    Columns columns{op.whole + first * op.width, op.rows, total,
                    static_cast<int>(std::min<int64_t>(kMembersInLaunch, total - first))};
    std::copy_n(op.parts.begin() + first, columns.count, columns.parts);
    DispatchAtLeast<4, 16, kMaxTileParts>(std::min(columns.count, kMaxTileParts), [&]<int kParts> {
      Launch(cuda, op.splits ? TransposeKernel<Unit, kParts, true> : TransposeKernel<Unit, kParts, false>,
             {CeilDiv(op.rows, kTileUnits / kParts) * CeilDiv(columns.count, kParts), kThreads}, columns);
    });
  }
}

}  // namespace

void Run(const Cuda& cuda, const CopyList& op) {
  const auto blocks_of = [](const CopyMember& copy) { return CeilDiv(copy.rows * copy.width, kBlockBytes); };
  LaunchList(cuda, CopyKernel, op.members, blocks_of, {.threads = kThreads});
}

void Run(const Cuda& cuda, const Interleaving& op) {
  uint64_t addresses = AddressBits(op.whole);
  for (const char* part : op.parts) addresses |= AddressBits(part);
  const auto is_unit = [&](int bytes) { return op.width == bytes && addresses % bytes == 0; };
  if (is_unit(2)) return Transpose<uint16_t>(cuda, op);
  if (is_unit(4)) return Transpose<uint32_t>(cuda, op);
  Run(cuda, op.AsCopies());
}

}  // namespace jax_ops
