// Attention of a list, with an online softmax: on tensor cores in half precision, and exact in float32.
// A block takes a run of query rows of one key/value head, so a group of query heads reads its keys once.
#include "common/reduce.cuh"
#include "lists/tile.cuh"

namespace jax_ops {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps, kMaxHeadSize = 128;

template <class T, int kQueries>
struct Head {
  Corner<const T> q, k, v;
  Corner<T> out;
  int first_row;

  __device__ Head(const AttentionMember& member, int block) {
    const int runs = CeilDiv(member.rows, kQueries), head = block / runs;
    first_row = block % runs * kQueries;
    q = Matrix<const T>(member.q, head, member.rows, member.key_size).From(first_row, 0);
    k = Matrix<const T>(member.k, head, member.keys, member.key_size);
    v = Matrix<const T>(member.v, head, member.keys, member.value_size);
    out = Matrix<T>(member.out, head, member.rows, member.value_size).From(first_row, 0);
  }
};

// The running maximum and sum of one query's softmax.
struct OnlineSoftmax {
  float top = -INFINITY, total = 0;

  __device__ float WeightOf(float score) const {
    return Exp2((score - (top == -INFINITY ? 0 : top)) * kLog2E);
  }
  // Returns what the sums so far must be multiplied by.
  __device__ float Raise(float score) {
    const float old_top = top;
    top = fmaxf(top, score);
    total *= WeightOf(old_top);
    return WeightOf(old_top);
  }
  // For a query whose weights kLanes threads have summed.
  template <int kLanes>
  __device__ float Share() const {
    const float sum = Sum<kLanes>(total);
    return sum == 0 ? 0 : 1 / sum;
  }
};

constexpr int kHalfQueries = 16 * kWarps, kHalfKeys = 64;

// One bit for each key of a tile.
struct Visible {
  uint64_t to_row[2];  // the two rows of this thread's accumulators
  uint64_t to_warp;
};

// The warp reads its 16 rows of the mask a row at a time, which coalesces, and votes them into bits.
template <class Bits>
__device__ Visible ReadMask(const AttentionMember& member, int first_row, int first_key) {
  const int lane = threadIdx.x % 32, rows = member.rows - first_row, keys = member.keys - first_key - lane;
  const Bits* mask = static_cast<const Bits*>(member.mask) + first_key + lane;
  Bits elements[16][2];
#pragma unroll
  for (int row = 0, query = first_row % member.queries; row < 16; ++row) {
    const Bits* at = mask + int64_t{query} * member.keys;
    elements[row][0] = row < rows && keys > 0 ? __ldg(at) : 1;
    elements[row][1] = row < rows && keys > 32 ? __ldg(at + 32) : 1;
    query = query + 1 < member.queries ? query + 1 : 0;
  }
  Visible visible{};
#pragma unroll
  for (int row = 0; row < 16; ++row) {
    const uint64_t bits = __ballot_sync(~0u, !AttentionMember::IsSet(elements[row][0])) |
                          uint64_t{__ballot_sync(~0u, !AttentionMember::IsSet(elements[row][1]))} << 32;
    if (lane / 4 == row % 8) visible.to_row[row / 8] = bits;
    visible.to_warp |= bits;
  }
  return visible;
}

__device__ Visible FindVisible(const AttentionMember& member, int first_row, int first_key) {
  if (first_row >= member.rows) return {};
  if (member.mask_bytes == 1) return ReadMask<uint8_t>(member, first_row, first_key);
  if (member.mask_bytes == 2) return ReadMask<uint16_t>(member, first_row, first_key);
  const uint64_t real = ~uint64_t{0} >> max(0, first_key + kHalfKeys - member.keys);
  return {{real, real}, real};
}

// Smaller heads are padded with zeros to kSize. Values load while scores are made, and the next keys while
// values are summed.
template <class T, int kSize>
__global__ void __launch_bounds__(kThreads, 3)
    HalfAttentionKernel(const __grid_constant__ Table<AttentionMember> table) {
  static_assert(kHalfQueries == kHalfKeys);
  using Rows = Tile<kHalfKeys, kSize, kThreads>;
  extern __shared__ __align__(128) char shared[];
  __shared__ uint64_t visible_to_warp[kWarps];
  const Rows queries{shared}, keys{shared + Rows::kBytes}, values{shared + 2 * Rows::kBytes};
  const auto [member, block] = table.Find();
  const Head<uint16_t, kHalfQueries> head(member, block);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, row = 16 * warp;

  queries.Fill(head.q);
  keys.Fill(head.k);
  CommitCopies();
  float sums[kSize / 8][4] = {};
  OnlineSoftmax softmax[2];
  for (int first_key = 0; first_key < member.keys; first_key += kHalfKeys) {
    const Visible visible = FindVisible(member, head.first_row + row, first_key);
    if (lane == 0) visible_to_warp[warp] = visible.to_warp;
    AwaitCopies();
    __syncthreads();  // the keys are in, and the values are free

    // A key that no query sees may hold NaN, which a zero weight would not remove.
    uint64_t used = 0;
    for (const uint64_t bits : visible_to_warp) used |= bits;
    values.Fill(head.v.From(first_key, 0), [used](int key) { return used >> key & 1; });
    CommitCopies();

    uint32_t weights[kHalfKeys / 16][4];
    if (visible.to_warp) {
      float scores[kHalfKeys / 8][4] = {};
#pragma unroll
      for (int d = 0; d < kSize; d += 16) {
        uint32_t a[4], b[4];
        queries.LoadLeft(a, row, d);
#pragma unroll
        for (int j = 0; j < kHalfKeys / 8; j += 2) {
          keys.LoadRightTransposed(b, 8 * j, d);
          Mma<T>(scores[j], a, b[0], b[1]), Mma<T>(scores[j + 1], a, b[2], b[3]);
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint64_t sees = visible.to_row[half] >> lane % 4 * 2;
        float top = -INFINITY;
#pragma unroll
        for (int i = 0; i < kHalfKeys / 4; ++i) {
          float& score = scores[i / 2][2 * half + i % 2];
          score = sees >> (i / 2 * 8 + i % 2) & 1 ? score * member.scale : -INFINITY;
          top = fmaxf(top, score);
        }
        const float decay = softmax[half].Raise(Max<4>(top));
#pragma unroll
        for (auto& sum : sums) sum[2 * half] *= decay, sum[2 * half + 1] *= decay;
#pragma unroll
        for (int j = 0; j < kHalfKeys / 8; ++j) {
          const float low = softmax[half].WeightOf(scores[j][2 * half]),
                      high = softmax[half].WeightOf(scores[j][2 * half + 1]);
          softmax[half].total += low + high;
          weights[j / 2][j % 2 * 2 + half] = PackPair<T>(low, high);
        }
      }
    }
    AwaitCopies();
    __syncthreads();  // the values are in, and the keys are free

    if (first_key + kHalfKeys < member.keys) keys.Fill(head.k.From(first_key + kHalfKeys, 0));
    CommitCopies();
    if (!visible.to_warp) continue;
#pragma unroll
    for (int i = 0; i < kHalfKeys / 16; ++i) {
#pragma unroll
      for (int j = 0; j < kSize / 8; j += 2) {
        uint32_t b[4];
        values.LoadRight(b, 16 * i, 8 * j);
        Mma<T>(sums[j], weights[i], b[0], b[1]), Mma<T>(sums[j + 1], weights[i], b[2], b[3]);
      }
    }
  }

  AwaitCopies();  // with no keys, the queries may still be landing
  __syncthreads();
  const float upper = softmax[0].Share<4>(), lower = softmax[1].Share<4>();
#pragma unroll
  for (int j = 0; j < kSize / 8; ++j) queries.template Put<T>(row, 8 * j, sums[j], upper, lower);
  __syncthreads();
  queries.Write(head.out);
}

constexpr int kWarpQueries = 4, kFloatQueries = kWarps * kWarpQueries, kFloatKeys = 32;
using FloatRow = float[kMaxHeadSize + 4];

template <int kRows>
__device__ void FillFloats(FloatRow (&tile)[kRows], Corner<const float> from) {
  static_assert(kThreads == kMaxHeadSize);
  const int column = threadIdx.x;
#pragma unroll 16
  for (int row = 0; row < kRows; ++row) {
    tile[row][column] = row < from.rows && column < from.columns ? __ldg(from.From(row, column).data) : 0;
  }
}

// A lane has one key while scores are made, and then four columns of the result.
__global__ void __launch_bounds__(kThreads)
    FloatAttentionKernel(const __grid_constant__ Table<AttentionMember> table) {
  __shared__ __align__(16) FloatRow queries[kFloatQueries], keys[kFloatKeys], values[kFloatKeys];
  const auto [member, block] = table.Find();
  const Head<float, kFloatQueries> head(member, block);
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32 * kWarpQueries;

  FillFloats(queries, head.q);
  float sums[kWarpQueries][4] = {};
  OnlineSoftmax softmax[kWarpQueries];
  for (int first_key = 0; first_key < member.keys; first_key += kFloatKeys) {
    __syncthreads();
    FillFloats(keys, head.k.From(first_key, 0));
    FillFloats(values, head.v.From(first_key, 0));
    __syncthreads();
    if (row >= head.q.rows) continue;

    float weights[kWarpQueries] = {}, four[4];
    for (int d = 0; d < member.key_size; d += 4) {
      Load(four, &keys[lane][d]);
#pragma unroll
      for (int i = 0; i < kWarpQueries * 4; ++i)
        weights[i / 4] += LoadPack<4>(&queries[row + i / 4][d])[i % 4] * four[i % 4];
    }
#pragma unroll
    for (int i = 0; i < kWarpQueries; ++i) {
      const bool hidden =
          first_key + lane >= member.keys || member.Hides(head.first_row + row + i, first_key + lane);
      const float score = hidden ? -INFINITY : __fmul_rn(weights[i], member.scale),
                  decay = softmax[i].Raise(Max<32>(score));
      for (float& sum : sums[i]) sum *= decay;
      softmax[i].total += weights[i] = softmax[i].WeightOf(score);
    }
#pragma unroll 8
    for (int key = 0; key < kFloatKeys; ++key) {
      Load(four, &values[key][4 * lane]);
#pragma unroll
      for (int i = 0; i < kWarpQueries; ++i) {
        const float weight = __shfl_sync(~0u, weights[i], key);
        for (int j = 0; j < 4; ++j)
          sums[i][j] = weight == 0 ? sums[i][j] : sums[i][j] + weight * four[j];  // a hidden value may be NaN
      }
    }
  }

  const Corner<float> out = head.out.From(row, 4 * lane);
#pragma unroll
  for (int i = 0; i < kWarpQueries; ++i) {
    const float share = softmax[i].Share<32>();
    for (int j = 0; j < 4; ++j) {
      if (i < out.rows && j < out.columns) *out.From(i, j).data = sums[i][j] * share;
    }
  }
}

}  // namespace

void Run(const Cuda& cuda, const FloatList<AttentionMember>& op) {
  int size = 0;
  for (const AttentionMember& member : op.members)
    size = std::max({size, member.key_size, member.value_size});
  Require(size <= kMaxHeadSize, "a head is larger than 128");
  const auto launch = [&](auto kernel, int queries, int shared_bytes) {
    const auto blocks_of = [=](const AttentionMember& member) {
      return int64_t{member.heads} * CeilDiv(member.rows, queries);
    };
    LaunchList(cuda, kernel, LongestFirst(op.members, &AttentionMember::keys), blocks_of,
               {.threads = kThreads, .shared_bytes = shared_bytes});
  };
  if (op.like.type == Type::kFloat32) return launch(FloatAttentionKernel, kFloatQueries, 0);
  DispatchHalf(op.like, [&]<class T> {
    DispatchAtLeast<64, kMaxHeadSize>(size, [&]<int kSize> {
      launch(HalfAttentionKernel<T, kSize>, kHalfQueries, 3 * Tile<kHalfKeys, kSize, kThreads>::kBytes);
    });
  });
}

}  // namespace jax_ops
