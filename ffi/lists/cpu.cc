#include <functional>

#include "attention/variant.h"
#include "lists/members.h"

namespace jax_ops {
namespace {

// Member i is cut into pieces(members[i]) pieces, and body(member, piece) runs for them all in one parallel
// loop.
template <class Member, class Pieces, class Body>
void ForEachPiece(const Cpu& cpu, const std::vector<Member>& members, Pieces pieces, Body body) {
  std::vector<int64_t> starts = {0};
  for (const Member& member : members) starts.push_back(starts.back() + pieces(member));
  cpu.ParallelFor(starts.back(), 1 + starts.back() / (16 * cpu.threads()), [&](int64_t begin, int64_t end) {
    int i = std::ranges::upper_bound(starts, begin) - starts.begin() - 1;
    for (int64_t piece = begin; piece < end; ++piece) {
      while (piece >= starts[i + 1]) ++i;
      body(members[i], piece - starts[i]);
    }
  });
}

}  // namespace
}  // namespace jax_ops

#define SIMD_SOURCE "lists/arithmetic_simd.h"
#include "common/simd.h"

namespace jax_ops {

void Run(const Cpu& cpu, const CopyList& op) {
  const auto grain = [](const CopyMember& copy) { return Cpu::Grain(copy.width / 4); };
  ForEachPiece(
      cpu, op.members,
      [&](const CopyMember& copy) { return copy.window().width ? CeilDiv(copy.rows, grain(copy)) : 0; },
      [&](const CopyMember& copy, int64_t piece) {
        const auto [offset, width] = copy.window();
        for (int64_t row = piece * grain(copy); row < std::min(copy.rows, (piece + 1) * grain(copy)); ++row) {
          std::memcpy(copy.to + row * copy.to_stride + offset, copy.from + row * copy.from_stride, width);
        }
      });
}

void Run(const Cpu& cpu, const Interleaving& op) { Run(cpu, op.AsCopies()); }
void Run(const Cpu& cpu, const FloatList<ScaleMember>& op) { SIMD_CHOOSE(ScaleList)(cpu, op); }
void Run(const Cpu& cpu, const FloatList<SoftmaxMember>& op) { SIMD_CHOOSE(SoftmaxList)(cpu, op); }
void Run(const Cpu& cpu, const FloatList<MatmulMember>& op) { SIMD_CHOOSE(MatmulList)(cpu, op); }
void Run(const Cpu& cpu, const FloatList<AttentionMember>& op) { SIMD_CHOOSE(AttentionList)(cpu, op); }

}  // namespace jax_ops
