// Matrix products of a list: on tensor cores in half precision, and with exact multiply-adds in float32.
#include "lists/tile.cuh"

namespace jax_ops {
namespace {

constexpr int kThreads = 256, kRows = 64, kColumns = 128;  // a block's share of one product
constexpr int kDepth = 64, kStages = 3;
constexpr int kStageBytes = (kRows + kColumns) * kDepth * 2;

template <class T>
struct Factors {
  Corner<const T> x, y;
  Corner<T> out;

  __device__ Factors(const MatmulMember& member, int block) {
    const int across = CeilDiv(member.columns, kColumns), down = CeilDiv(member.rows, kRows);
    const int column = block % across * kColumns, row = block / across % down * kRows,
              matrix = block / across / down;
    x = Matrix<const T>(member.x, matrix, member.rows, member.depth).From(row, 0);
    y = member.transposed ? Matrix<const T>(member.y, matrix, member.columns, member.depth).From(column, 0)
                          : Matrix<const T>(member.y, matrix, member.depth, member.columns).From(0, column);
    out = Matrix<T>(member.out, matrix, member.rows, member.columns).From(row, column);
  }
};

// Eight warps, two down and four across, each with 32x32 sums.
template <class T, bool kTransposed>
__global__ void __launch_bounds__(kThreads, 2)
    HalfMatmulKernel(const __grid_constant__ Table<MatmulMember> table, const float* alpha_at) {
  using Left = Tile<kRows, kDepth, kThreads>;
  using Right = Tile<kTransposed ? kColumns : kDepth, kTransposed ? kDepth : kColumns, kThreads>;
  extern __shared__ __align__(128) char shared[];
  const auto [member, block] = table.Find();
  const Factors<uint16_t> factors(member, block);
  const int steps = CeilDiv(member.depth, kDepth), row = threadIdx.x / 128 * 32,
            column = threadIdx.x / 32 % 4 * 32;
  const bool has_work = row < factors.out.rows && column < factors.out.columns;
  const float alpha = *alpha_at;
  const auto left = [&](int step) { return Left{shared + step % kStages * kStageBytes}; };
  const auto right = [&](int step) { return Right{left(step).data + Left::kBytes}; };

  float sums[2][4][4] = {};
  for (int step = 1 - kStages; step < steps; ++step) {
    if (step >= 0) {
      AwaitCopies<kStages - 2>();
      __syncthreads();  // this step's tiles are in, and the last step's are free
    }
    if (const int next = step + kStages - 1; next < steps) {
      left(next).Fill(factors.x.From(0, next * kDepth));
      right(next).Fill(kTransposed ? factors.y.From(0, next * kDepth) : factors.y.From(next * kDepth, 0));
    }
    CommitCopies();
    if (step < 0 || !has_work) continue;
#pragma unroll
    for (int d = 0; d < kDepth; d += 16) {
      uint32_t a[2][4], b[2][4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        left(step).LoadLeft(a[i], row + 16 * i, d);
        kTransposed ? right(step).LoadRightTransposed(b[i], column + 16 * i, d)
                    : right(step).LoadRight(b[i], d, column + 16 * i);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j) Mma<T>(sums[i][j], a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
      }
    }
  }

  const Tile<kRows, kColumns, kThreads> result{shared};
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) result.Put<T>(row + 16 * i, column + 8 * j, sums[i][j], alpha, alpha);
  }
  __syncthreads();
  result.Write(factors.out);
}

constexpr int kFloatDepth = 16;

// kFloatDepth steps of one factor, on their way through registers to shared memory as [depth][kWidth].
template <int kWidth>
struct FloatSlab {
  static constexpr int kHeld = kFloatDepth * kWidth / kThreads;
  using Shared = float[kFloatDepth][kWidth + 4];
  Corner<const float> matrix;
  bool depth_is_columns;
  float held[kHeld];

  // Neighbouring threads take neighbours in memory. The result is (row, column) in the matrix.
  __device__ int2 Place(int i) const {
    const unsigned at = i * kThreads + threadIdx.x % kThreads;
    return depth_is_columns ? make_int2(at / kFloatDepth, at % kFloatDepth)
                            : make_int2(at / kWidth, at % kWidth);
  }

  __device__ void Fetch(int depth) {
    const Corner<const float> from = depth_is_columns ? matrix.From(0, depth) : matrix.From(depth, 0);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const auto [row, column] = Place(i);
      held[i] = row < from.rows && column < from.columns ? __ldg(from.From(row, column).data) : 0;
    }
  }

  __device__ void Deliver(Shared& to) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const auto [row, column] = Place(i);
      (depth_is_columns ? to[column][row] : to[row][column]) = held[i];
    }
  }
};

// A warp has eight rows, and each of its threads four columns of them.
template <bool kTransposed>
__global__ void __launch_bounds__(kThreads, 2)
    FloatMatmulKernel(const __grid_constant__ Table<MatmulMember> table, const float* alpha_at) {
  __shared__ __align__(16) FloatSlab<kRows>::Shared xs;
  __shared__ __align__(16) FloatSlab<kColumns>::Shared ys;
  const auto [member, block] = table.Find();
  const Factors<float> factors(member, block);
  const int row = threadIdx.x / 32 * 8, column = threadIdx.x % 32 * 4;
  FloatSlab<kRows> x{factors.x, true};
  FloatSlab<kColumns> y{factors.y, kTransposed};

  float sums[8][4] = {};
  x.Fetch(0), y.Fetch(0);
  for (int depth = 0; depth < member.depth; depth += kFloatDepth) {
    __syncthreads();
    x.Deliver(xs), y.Deliver(ys);
    __syncthreads();
    x.Fetch(depth + kFloatDepth), y.Fetch(depth + kFloatDepth);
    if (row >= factors.out.rows) continue;
#pragma unroll
    for (int d = 0; d < kFloatDepth; ++d) {
      float a[8], b[4];
      Load(a, &xs[d][row]), Load(b, &ys[d][column]);
#pragma unroll
      for (int i = 0; i < 32; ++i) sums[i / 4][i % 4] += a[i / 4] * b[i % 4];
    }
  }

  const Corner<float> out = factors.out.From(row, column);
  const float alpha = *alpha_at;
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    if (i / 4 < out.rows && i % 4 < out.columns) *out.From(i / 4, i % 4).data = alpha * sums[i / 4][i % 4];
  }
}

}  // namespace

void Run(const Cuda& cuda, const FloatList<MatmulMember>& op) {
  const auto blocks_of = [](const MatmulMember& member) {
    return int64_t{member.batch} * CeilDiv(member.rows, kRows) * CeilDiv(member.columns, kColumns);
  };
  const auto launch = [&](auto plain, auto transposed, int shared_bytes) {
    LaunchList(cuda, op.members[0].transposed ? transposed : plain,
               LongestFirst(op.members, &MatmulMember::depth), blocks_of,
               {.threads = kThreads, .shared_bytes = shared_bytes}, op.factor);
  };
  if (op.like.type == Type::kFloat32) return launch(FloatMatmulKernel<false>, FloatMatmulKernel<true>, 0);
  DispatchHalf(op.like, [&]<class T> {
    launch(HalfMatmulKernel<T, false>, HalfMatmulKernel<T, true>, kStages * kStageBytes);
  });
}

}  // namespace jax_ops
