// A thread takes the same eight pairs of a few heads of one token, which share their sines and cosines.
#include <bit>

#include "common/launch.cuh"
#include "common/loops.h"
#include "common/pack.cuh"
#include "rope/heads.h"

namespace jax_ops {
namespace {

constexpr int kThreads = 128, kHeads = 4, kPack = 8;

template <class T>
struct Params {
  const T* x;
  HeadTargets<T> targets;
  Weights<T> query_weight, key_weight;
  const float* rotation;
  int64_t tokens;
  int heads, size, queries, prepared;
  int touched;    // heads: those after the prepared ones are copied
  int lane_bits;  // a power of two of lanes share a head, and some may have no part of it
  float epsilon;
  Divider by_head_groups;
};

template <class T>
__global__ void __launch_bounds__(kThreads) Prepare(Params<T> p) {
  AdmitSuccessor();
  const auto [token, head_group] = p.by_head_groups(GlobalThread() >> p.lane_bits);
  const int column = (threadIdx.x & ((1 << p.lane_bits) - 1)) * kPack, first_head = head_group * kHeads;
  const int half = p.size / 2, heads = token < p.tokens && column < half ? p.touched - first_head : 0;
  const int64_t at = (token * p.heads + first_head) * p.size + column;

  float cosines[kPack], sines[kPack];
  if (p.rotation && heads > 0) {
    Load(cosines, p.rotation + token * p.size + column);
    Load(sines, p.rotation + token * p.size + half + column);
  }
  const int slot = heads > 0 ? p.targets.Slot(token) : -1;
  AwaitPredecessor();
  Pack<T, kPack> loaded[kHeads][2] = {};
#pragma unroll
  for (int i = 0; i < 2 * kHeads; ++i) {
    if (i / 2 < heads) loaded[i / 2][i % 2] = LoadPack<kPack>(p.x + at + i * half);
  }

#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    float values[2][kPack], squares = 0;
#pragma unroll
    for (int i = 0; i < 2 * kPack; ++i) {
      const float value = values[i / kPack][i % kPack] = loaded[head][i / kPack][i % kPack];
      squares += value * value;
    }
    for (int bit = 0; (p.query_weight || p.key_weight) && bit < p.lane_bits; ++bit)
      squares += __shfl_xor_sync(~0u, squares, 1 << bit);
    T* target = head < heads ? p.targets.Of(token, slot, first_head + head) : nullptr;
    if (!target) continue;

    const bool is_prepared = first_head + head < p.prepared;
    if (const auto weight = first_head + head < p.queries ? p.query_weight : p.key_weight;
        weight && is_prepared) {
      const float scale = rsqrtf(squares / p.size + p.epsilon);
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        float factors[kPack];
        Load(factors, weight, side * half + column);
#pragma unroll
        for (int i = 0; i < kPack; ++i) values[side][i] *= scale * factors[i];
      }
    }
    if (p.rotation && is_prepared) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const float first = values[0][i], second = values[1][i];
        values[0][i] = first * cosines[i] - second * sines[i];
        values[1][i] = second * cosines[i] + first * sines[i];
      }
    }
    Store(target + column, values[0]);
    Store(target + column + half, values[1]);
  }
}

}  // namespace

void Run(const Cuda& cuda, const PrepareHeads& op) {
  const int heads = op.qkv.dim(1), size = op.qkv.dim(2), prepared = op.queries + op.keys;
  Require(size % (2 * kPack) == 0 && size <= 32 * 2 * kPack, "the kernel does not take this head size");
  const int touched = op.qkv.data == op.out.data ? prepared : heads, head_groups = CeilDiv(touched, kHeads);
  const int lane_bits = std::bit_width<unsigned>(size / (2 * kPack) - 1);
  DispatchFloat(op.qkv, [&]<class T> {
    const Params<T> p{.x = op.qkv.as<T>(),
                      .targets = HeadTargets<T>(op),
                      .query_weight = Weights<T>(op.query_weight),
                      .key_weight = Weights<T>(op.key_weight),
                      .rotation = op.rotation.as<float>(),
                      .tokens = op.qkv.dim(0),
                      .heads = heads,
                      .size = size,
                      .queries = static_cast<int>(op.queries),
                      .prepared = prepared,
                      .touched = touched,
                      .lane_bits = lane_bits,
                      .epsilon = op.epsilon,
                      .by_head_groups = Divider(head_groups)};
    Launch(cuda, Prepare<T>, {CeilDiv(p.tokens * head_groups << lane_bits, kThreads), kThreads}, p);
  });
}

}  // namespace jax_ops
