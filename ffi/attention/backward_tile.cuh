// How the CUDA backward kernels divide their work.
//
// A block owns a tile of one sequence's rows and walks over the rows of the other side, so nothing is summed
// across blocks and every call gives the same bits. The first pass owns queries: it writes d_q and the
// QueryStates. The second owns keys, walks over the queries of their whole group, and writes d_k and d_v.
#pragma once

#include "attention/backward.h"
#include "common/launch.cuh"
#include "common/reduce.cuh"

namespace jax_ops {

template <int kRows, bool kByKey>
struct BackwardTile {
  int head;             // among the query heads, or by key among the key/value heads
  int64_t row;          // the first own row, in its packed array
  int first, count;     // its position in the sequence, and the number of own rows: 0 for an idle block
  Sequence other;       // of the other side
  int begin, per_head;  // the first position to visit there, and the number of tiles from it on
  int steps;            // tiles to visit in all
  int shift;            // query i stands at key position i + shift

  // Sequence b starts at tile offsets[b] / kRows + b. That leaves each enough tiles, at most one of them
  // idle, and needs no prefix sum. The spare rows count as a last sequence, with nothing on the other side.
  static int64_t Blocks(const AttentionBackward& op) {
    const Offsets& own = kByKey ? op.keys : op.queries;
    return (own.capacity / kRows + own.batch + 1) * OwnHeads(op);
  }

  __device__ BackwardTile(const AttentionBackward& op, unsigned block) : head(block % OwnHeads(op)) {
    const Offsets &own = kByKey ? op.keys : op.queries, &others = kByKey ? op.queries : op.keys;
    const int64_t tile = block / OwnHeads(op);
    const auto first_tile = [&](int b) { return own.at(b) / kRows + b; };
    int b = 0;
    for (int candidates = own.batch + 1; candidates > 1;) {  // each lane of a warp tries one
      const int stride = CeilDiv(candidates, 32), probe = threadIdx.x % 32 * stride;
      const int passed = __popc(__ballot_sync(~0u, probe < candidates && first_tile(b + probe) <= tile));
      const int skipped = max(passed - 1, 0) * stride;
      b += skipped, candidates = min(stride, candidates - skipped);
    }
    const bool spare = b == own.batch;
    const Sequence sequence = spare ? Sequence{own.total(), int(own.capacity - own.total())} : own[b];
    other = spare ? Sequence{} : others[b];
    first = (tile - first_tile(b)) * kRows;
    row = sequence.start + first;
    count = first < 0 ? 0 : Clamp(sequence.length - first, 0, kRows);
    shift = kByKey ? sequence.length - other.length : other.length - sequence.length;
    begin = kByKey && op.causal ? max(0, first - shift) : 0;
    const int end = !kByKey && op.causal ? first + count + shift : other.length;
    per_head = CeilDiv(max(0, end - begin), kRows);
    steps = per_head * (kByKey ? op.group : 1);
  }

  struct Visit {
    int head;  // of the other side
    int first, count;
    int64_t row;
  };

  __device__ Visit visit(const AttentionBackward& op, int step) const {
    const int member = kByKey && op.group > 1 ? step / per_head : 0;
    const int position = begin + (step - member * per_head) * kRows;
    return {kByKey ? head * op.group + member : head / op.group, position,
            min(kRows, other.length - position), other.start + position};
  }

  // For row `own` of this tile and row `visited` of the one that it visits.
  __device__ int key(const Visit& visit, int own, int visited) const {
    return kByKey ? first + own : visit.first + visited;
  }
  __device__ int behind(const Visit& visit, int own, int visited) const {
    return (kByKey ? visit.first + visited : first + own) + shift - key(visit, own, visited);
  }

 private:
  HOST_DEVICE static unsigned OwnHeads(const AttentionBackward& op) {
    return kByKey ? op.heads / op.group : op.heads;
  }
};

template <int kLanes>
__device__ inline float SumSlopeTerm(const SlopeTerm& term) {
  return SlopeTerm{Sum<kLanes>(term.moment), Sum<kLanes>(term.remainder), Sum<kLanes>(term.mean_distance)}
      .value();
}

void DifferentiateExactly(const Cuda& cuda, const AttentionBackward& op);   // any type and head size
void DifferentiateOnHopper(const Cuda& cuda, const AttentionBackward& op);  // 16-bit types; head size 64

}  // namespace jax_ops
