// Softmax of a list. A line is shared by just enough threads to hold it in registers, so it is read once; one
// too long for a block is taken in chunks, and all but the last are read again.
#include "common/mma.cuh"
#include "lists/table.cuh"

namespace jax_ops {
namespace {

constexpr int kThreadBits = 8, kThreads = 1 << kThreadBits;
// The values in a thread's registers. With lanes a power of two, the second choice keeps two thirds of them
// real.
constexpr int kMostHeld = 32, kFewerHeld = 24;
template <class T>
constexpr int kVectorOf = 16 / sizeof(T);

struct PlannedMember : SoftmaxMember {
  int lane_bits;  // 2^lane_bits threads share a line
};

// A thread's part of a contiguous line. Vectors are aligned in memory, so the first and last may overhang the
// line.
template <class T, int kValues>
struct RowPart {
  static constexpr int kHeld = kValues, kVector = kVectorOf<T>;
  const T* x;  // at the line's first vector
  T* out;
  int64_t begin, end, readable;  // counted from x
  int lane, lanes;

  __device__ RowPart(const SoftmaxMember& member, int64_t line, int lane, int lanes)
      : lane(lane), lanes(lanes) {
    const int64_t first = line * member.length / kVector * kVector;
    x = static_cast<const T*>(member.x) + first, out = static_cast<T*>(member.out) + first;
    begin = line * member.length - first, end = line < member.lines ? begin + member.length : 0;
    readable = member.lines * member.length - first;
  }

  __device__ void Read(int64_t chunk, float (&values)[kHeld]) const {
    Pack<T, kVector> packs[kHeld / kVector] = {};
    const int64_t first = chunk + lane * kVector;
    const int low = max(begin - first, int64_t{0}), high = Clamp<int64_t>(end - first, 0, kThreads * kHeld);
    const int limit = Clamp<int64_t>(readable - first, 0, kThreads * kHeld);
#pragma unroll
    for (int i = 0, at = 0; i < kHeld / kVector; ++i, at += lanes * kVector) {
      if (at < high && at + kVector <= limit) packs[i] = LoadPack<kVector>(x + first + at);
    }
#pragma unroll
    for (int i = 0, at = 0; i < kHeld / kVector; ++i, at += lanes * kVector) {
      if (at < high && at + kVector > limit) packs[i] = LoadEnd(x + first + at, high - at);
#pragma unroll
      for (int j = 0; j < kVector; ++j) {
        values[i * kVector + j] = (i > 0 || j >= low) && j < high - at ? packs[i][j] : -INFINITY;
      }
    }
  }

  __device__ void Write(int64_t chunk, const float (&values)[kHeld], float factor) const {
    const int64_t first = chunk + lane * kVector;
    const int low = max(begin - first, int64_t{0}), high = Clamp<int64_t>(end - first, 0, kThreads * kHeld);
#pragma unroll
    for (int i = 0, at = 0; i < kHeld / kVector; ++i, at += lanes * kVector) {
      if (at >= high) break;
      float vector[kVector];
#pragma unroll
      for (int j = 0; j < kVector; ++j) vector[j] = values[i * kVector + j] * factor;
      if (at >= low && at + kVector <= high) {
        Store(out + first + at, vector);
        continue;
      }
#pragma unroll
      for (int j = 0; j < kVector; ++j) {
        if ((i > 0 || j >= low) && j < high - at) out[first + at + j] = T(vector[j]);
      }
    }
  }

  // The member's last vector, where that is not whole.
  __device__ __noinline__ static Pack<T, kVector> LoadEnd(const T* from, int count) {
    alignas(16) T elements[kVector];
#pragma unroll
    for (int j = 0; j < kVector; ++j) elements[j] = from[min(j, count - 1)];
    Pack<T, kVector> pack;
    memcpy(&pack, elements, sizeof pack);
    return pack;
  }
};

// A thread's part of a line with any stride and alignment. Neighbouring threads hold neighbouring lines.
template <class T>
struct ColumnPart {
  static constexpr int kHeld = kMostHeld;
  const T* x;  // at the thread's first element
  T* out;
  int64_t length, stride;
  int lanes;

  __device__ ColumnPart(const SoftmaxMember& member, int64_t line, int lane, int lanes)
      : length(line < member.lines ? member.length - lane : 0), stride(member.inner), lanes(lanes) {
    const int64_t first = member.LineStart(line) + lane * stride;
    x = static_cast<const T*>(member.x) + first, out = static_cast<T*>(member.out) + first;
  }

  __device__ int Count(int64_t chunk) const {
    return CeilDiv<int>(Clamp<int64_t>(length - chunk, 0, lanes * kHeld), lanes);
  }

  __device__ void Read(int64_t chunk, float (&values)[kHeld]) const {
    const int count = Count(chunk);
    const T* from = x + chunk * stride;
    T elements[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i, from += lanes * stride) elements[i] = i < count ? *from : T(-INFINITY);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) values[i] = elements[i];
  }

  __device__ void Write(int64_t chunk, const float (&values)[kHeld], float factor) const {
    const int count = Count(chunk);
    T* to = out + chunk * stride;
#pragma unroll
    for (int i = 0; i < kHeld; ++i, to += lanes * stride) {
      if (i < count) *to = T(values[i] * factor);
    }
  }
};

// The sum of e^(x - top) over some of a line.
struct Total {
  float top, sum;

  __device__ float WeightOf(float x) const { return Exp2((x - (top == -INFINITY ? 0 : top)) * kLog2E); }
  __device__ Total operator+(Total other) const {
    Total both{fmaxf(top, other.top)};
    // Rounding each product first gives every thread of a line the same bits.
    both.sum = __fmul_rn(sum, both.WeightOf(top)) + __fmul_rn(other.sum, both.WeightOf(other.top));
    return both;
  }
};

template <int kHeld>
__device__ Total Exponentiate(float (&values)[kHeld]) {
  Total total{-INFINITY, 0};
#pragma unroll
  for (const float value : values) total.top = fmaxf(total.top, value);
#pragma unroll
  for (float& value : values) total.sum += value = total.WeightOf(value);
  return total;
}

// The Total of the thread whose index differs in this bit.
__device__ Total Exchange(Total total, int bit) {
  if (bit < 5) return {__shfl_xor_sync(~0u, total.top, 1 << bit), __shfl_xor_sync(~0u, total.sum, 1 << bit)};
  __shared__ Total totals[kThreads];
  __syncthreads();
  totals[threadIdx.x] = total;
  __syncthreads();
  return totals[threadIdx.x ^ 1 << bit];
}

// The threads of a line differ in `lane_bits` bits of their index, from `first_bit` on.
template <class Part>
__device__ void Softmax(const Part& part, int64_t span, int first_bit, int lane_bits) {
  const int chunk_size = Part::kHeld << lane_bits;
  float values[Part::kHeld];
  Total line{-INFINITY, 0}, held;
  int64_t chunk = 0;
  for (;; chunk += chunk_size) {
    part.Read(chunk, values);
    line = line + (held = Exponentiate(values));
    if (chunk + chunk_size >= span) break;
  }
  for (int bit = first_bit; bit < first_bit + lane_bits; ++bit) line = line + Exchange(line, bit);
  const float share = line.sum == 0 ? 0 : 1 / line.sum;
  for (;;) {
    part.Write(chunk, values, line.WeightOf(held.top) * share);
    if ((chunk -= chunk_size) < 0) break;
    part.Read(chunk, values);
    held = Exponentiate(values);
  }
}

HOST_DEVICE bool HasVectors(const SoftmaxMember& member) {
  return member.inner == 1 && AddressBits(member.x, member.out) % 16 == 0;
}

// The most elements that the vectors of a line cover.
template <class T>
HOST_DEVICE int64_t Span(const SoftmaxMember& member) {
  constexpr int kVector = kVectorOf<T>;
  return member.length + (HasVectors(member) && member.length % kVector ? kVector - 1 : 0);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    SoftmaxKernel(const __grid_constant__ Table<PlannedMember> table) {
  const auto [member, block] = table.Find();
  const int thread = threadIdx.x, lane_bits = member.lane_bits, line_bits = kThreadBits - lane_bits,
            lanes = 1 << lane_bits;
  const int64_t first_line = int64_t{block} << line_bits;
  if (HasVectors(member)) {
    const int64_t line = first_line + (thread >> lane_bits), span = Span<T>(member);
    const int lane = thread & (lanes - 1);
    span <= kFewerHeld* lanes ? Softmax(RowPart<T, kFewerHeld>(member, line, lane, lanes), span, 0, lane_bits)
                              : Softmax(RowPart<T, kMostHeld>(member, line, lane, lanes), span, 0, lane_bits);
  } else {
    const ColumnPart<T> part(member, first_line + (thread & ((1 << line_bits) - 1)), thread >> line_bits,
                             lanes);
    Softmax(part, member.length, line_bits, lane_bits);
  }
}

template <class T>
PlannedMember Plan(const SoftmaxMember& member) {
  const auto bits_for = [](int64_t count) { return static_cast<int>(std::bit_width<uint64_t>(count - 1)); };
  const int neighbour_bits =
      std::min(4, bits_for(member.inner));  // enough lines side by side to fill a sector
  return {member, std::min(bits_for(CeilDiv(Span<T>(member), kMostHeld)), kThreadBits - neighbour_bits)};
}

}  // namespace

void Run(const Cuda& cuda, const FloatList<SoftmaxMember>& op) {
  DispatchFloat(op.like, [&]<class T> {
    std::vector<PlannedMember> members;
    for (const SoftmaxMember& member : op.members) members.push_back(Plan<T>(member));
    const auto blocks_of = [](const PlannedMember& member) {
      return CeilDiv(member.lines, kThreads >> member.lane_bits);
    };
    LaunchList(cuda, SoftmaxKernel<T>, members, blocks_of, {.threads = kThreads});
  });
}

}  // namespace jax_ops
