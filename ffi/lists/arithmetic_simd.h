// The list ops that compute, on the CPU.
#include "attention/head_simd.h"
#include "gemm/block_simd.h"

template <class T>
[[gnu::noinline]] void Scale(const auto* from, float factor, T* to, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) Store(to + i, Load(from + i, count - i) * factor, count - i);
}

void ScaleList(const Cpu& cpu, const FloatList<ScaleMember>& op) {
  const int64_t grain = Cpu::Grain(0);
  ForEachPiece(
      cpu, op.members, [&](const ScaleMember& member) { return CeilDiv(member.count, grain); },
      [&](const ScaleMember& member, int64_t piece) {
        const int64_t first = piece * grain;
        DispatchFloat(op.like, [&]<class T> {
          Scale(static_cast<const T*>(member.x) + first, *op.factor, static_cast<T*>(member.out) + first,
                std::min(grain, member.count - first));
        });
      });
}

// Turns scores into weights in place, and returns what they must be multiplied by to sum to one.
inline float Exponentiate(float* scores, int64_t length) {
  std::fill(scores + length, scores + WholeVectors(length), -INFINITY);
  Floats tops = Splat(-INFINITY), totals = {};
  for (int64_t i = 0; i < length; i += kLanes) tops = Max(Load(scores + i), tops);
  float top = -INFINITY;
  for (int lane = 0; lane < kLanes; ++lane) top = std::max(top, +tops[lane]);
  if (top == -INFINITY) top = 0;
  for (int64_t i = 0; i < length; i += kLanes) {
    const Floats weights = Exp(Load(scores + i) - top);
    Store(scores + i, weights);
    totals += weights;
  }
  return Sum(totals) == 0 ? 0 : 1 / Sum(totals);
}

template <class T>
void SoftmaxLine(const T* x, T* out, int64_t length, int64_t stride, float* values) {
  if (stride == 1) {
    Widen(x, length, values);
    return Scale(values, Exponentiate(values, length), out, length);
  }
  for (int64_t i = 0; i < length; ++i) values[i] = x[i * stride];
  const float share = Exponentiate(values, length);
  for (int64_t i = 0; i < length; ++i) out[i * stride] = T(values[i] * share);
}

void SoftmaxList(const Cpu& cpu, const FloatList<SoftmaxMember>& op) {
  ForEachPiece(
      cpu, op.members,
      [](const SoftmaxMember& member) { return CeilDiv(member.lines, Cpu::Grain(member.length)); },
      [&](const SoftmaxMember& member, int64_t piece) {
        const Scratch values(member.length);
        const int64_t grain = Cpu::Grain(member.length);
        for (int64_t line = piece * grain; line < std::min(member.lines, (piece + 1) * grain); ++line) {
          const int64_t start = member.LineStart(line);
          DispatchFloat(op.like, [&]<class T> {
            SoftmaxLine(static_cast<const T*>(member.x) + start, static_cast<T*>(member.out) + start,
                        member.length, member.inner, values);
          });
        }
      });
}

template <class T>
void MultiplyMember(const MatmulMember& member, BlockGrid::Block block, int64_t matrix, float alpha) {
  const int64_t depth = member.depth, columns = member.columns, first_row = matrix * member.rows + block.row;
  const T* y = static_cast<const T*>(member.y) + matrix * depth * columns;
  T* out = static_cast<T*>(member.out) + first_row * columns + block.column;
  BlockProduct product(depth, block.columns);
  member.transposed ? product.PackRows(y + block.column * depth)
                    : product.PackColumns(y + block.column, columns);
  product.Multiply(
      static_cast<const T*>(member.x) + first_row * depth, block.rows,
      [&](int64_t row, const float* sums) { Scale(sums, alpha, out + row * columns, block.columns); });
}

void MatmulList(const Cpu& cpu, const FloatList<MatmulMember>& op) {
  const auto grid_of = [](const MatmulMember& member) {
    return BlockGrid(member.rows, member.columns, member.depth);
  };
  ForEachPiece(
      cpu, op.members, [&](const MatmulMember& member) { return member.batch * grid_of(member).size(); },
      [&](const MatmulMember& member, int64_t piece) {
        const BlockGrid grid = grid_of(member);
        DispatchFloat(op.like, [&]<class T> {
          MultiplyMember<T>(member, grid[piece % grid.size()], piece / grid.size(), *op.factor);
        });
      });
}

struct MaskRules {
  const AttentionMember& member;
  int64_t first_row, rows;

  static constexpr float sink = -INFINITY;

  Range KeysSeen(int, int) const { return {0, member.keys}; }

  bool IsUnused(int64_t key) const {
    for (int i = 0; i < rows; ++i) {
      if (!member.Hides(first_row + i, key)) return false;
    }
    return true;
  }

  SIMD_INLINE Floats Score(Floats products, int query, int64_t key) const {
    if (!member.mask) return products * member.scale;
    Ints hidden = {};
#pragma GCC unroll 1
    for (int i = 0; i < kLanes; ++i) hidden[i] = member.Hides(first_row + query + i, key);
    return hidden ? -INFINITY : products * member.scale;
  }

  SIMD_INLINE Floats Drop(Floats weights, int, int64_t) const { return weights; }
};

template <class T>
void AttendMember(const AttentionMember& member, int64_t head, int64_t first) {
  const int64_t row = head * member.rows + first, key = head * member.keys;
  const int64_t count = std::min<int64_t>(HeadAttention::kMaxQueries, member.rows - first);
  HeadAttention(member.key_size, member.value_size)
      .Attend<T>({static_cast<const T*>(member.q) + row * member.key_size, member.key_size, count},
                 {static_cast<const T*>(member.k) + key * member.key_size, member.key_size, member.keys},
                 {static_cast<const T*>(member.v) + key * member.value_size, member.value_size, member.keys},
                 {static_cast<T*>(member.out) + row * member.value_size, member.value_size, count},
                 MaskRules{member, first, count});
}

void AttentionList(const Cpu& cpu, const FloatList<AttentionMember>& op) {
  const auto runs = [](const AttentionMember& member) {
    return CeilDiv<int64_t>(member.rows, HeadAttention::kMaxQueries);
  };
  ForEachPiece(
      cpu, op.members, [&](const AttentionMember& member) { return member.heads * runs(member); },
      [&](const AttentionMember& member, int64_t piece) {
        DispatchFloat(op.like, [&]<class T> {
          AttendMember<T>(member, piece / runs(member), piece % runs(member) * HeadAttention::kMaxQueries);
        });
      });
}
