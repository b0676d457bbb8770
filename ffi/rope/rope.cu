// A thread takes the same columns of a few heads of one token, which share their sines and cosines.
#include "common/launch.cuh"
#include "common/loops.h"
#include "common/pack.cuh"
#include "rope/rope.h"

namespace jax_ops {
namespace {

constexpr int kThreads = 128, kHeads = 4;

template <class T>
struct Params {
  const T* x;
  T* out;
  Angles<T> turns;
  int64_t tokens, heads, size, pairs;
  // A head's pieces are its packs of pairs, and then its packs of elements that do not turn.
  Divider by_pieces, by_head_groups;
};

template <class T, int kPack>
__global__ void __launch_bounds__(kThreads) Rotate(Params<T> p) {
  const auto [group, piece] = p.by_pieces(GlobalThread());
  const auto [token, head_group] = p.by_head_groups(group);
  if (token >= p.tokens) return;
  const int64_t column = piece * kPack, first_head = head_group * kHeads;
  const int heads = min(p.heads - first_head, int64_t{kHeads});
  const bool is_pair = column < p.pairs;
  const auto first_at = [&, token = token](int head) {
    return (token * p.heads + first_head + head) * p.size + column;
  };

  // For a piece that does not turn, the place of the second elements is its own.
  Pack<T, kPack> firsts[kHeads], seconds[kHeads];
#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    if (head < heads && is_pair) firsts[head] = LoadPack<kPack>(p.x + first_at(head));
    if (head < heads) seconds[head] = LoadPack<kPack>(p.x + first_at(head) + p.pairs);
  }
  if (!is_pair) {
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      if (head < heads) *reinterpret_cast<Pack<T, kPack>*>(p.out + first_at(head) + p.pairs) = seconds[head];
    }
    return;
  }

  float cosines[kPack], sines[kPack];
#pragma unroll
  for (int i = 0; i < kPack; ++i)
    sincospif(2 * static_cast<float>(p.turns(token, column + i)), &sines[i], &cosines[i]);
#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    if (head >= heads) break;
    float first[kPack], second[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      first[i] = firsts[head][i] * cosines[i] - seconds[head][i] * sines[i];
      second[i] = seconds[head][i] * cosines[i] + firsts[head][i] * sines[i];
    }
    Store(p.out + first_at(head), first);
    Store(p.out + first_at(head) + p.pairs, second);
  }
}

}  // namespace

void Run(const Cuda& cuda, const Rope& op) {
  const int64_t tokens = op.x.dim(0), heads = op.x.dim(1), size = op.x.dim(2), pairs = op.frequencies.size();
  DispatchFloat(op.x, [&]<class T> {
    constexpr int kWide = 16 / sizeof(T);
    const bool aligned = size % kWide == 0 && pairs % kWide == 0 && op.x.aligned() && op.out.aligned();
    const int64_t pieces = (size - pairs) / (aligned ? kWide : 1), head_groups = CeilDiv(heads, kHeads);
    const Params<T> p{op.x.as<T>(), op.out.as<T>(),  Angles<T>(op),       tokens, heads, size,
                      pairs,        Divider(pieces), Divider(head_groups)};
    Launch(cuda, aligned ? Rotate<T, kWide> : Rotate<T, 1>,
           {CeilDiv(tokens * head_groups * pieces, kThreads), kThreads}, p);
  });
}

}  // namespace jax_ops
