// Shared contexts: equal prompts are found, computed once, and their results handed back to every row.
#include <numeric>

#include "common/handler.h"
#include "common/loops.h"
#include "common/scan.h"
#include "gpt/equal_rows.h"

namespace jax_ops {

JAX_OPS_HANDLER(find_context_dups) {
  const auto [ids, lengths] = call.operands<2>();
  const auto results = call.results<4>();
  int32_t *shared = results[0].as<int32_t>(), *to_compact = results[1].as<int32_t>();
  int32_t *to_batch = results[2].as<int32_t>(), *compact_size = results[3].as<int32_t>();
  const int64_t batch = ids.dim(0);
  if (batch == 0) return device.Fill(compact_size, 0, sizeof(int32_t));

  Run(device,
      EqualRows{{ids.as<int32_t>(), lengths.as<int32_t>(), batch, ids.dim(1)}, shared, call.workspace});
  const auto is_first = [=] HOST_DEVICE(int64_t, int64_t b) -> int64_t { return shared[b] == b; };
  Scan(device, 1, batch, is_first, [=] HOST_DEVICE(int64_t, int64_t b, int64_t rank, int64_t distinct) {
    if (shared[b] == b) to_compact[b] = rank, to_batch[rank] = b;
    if (b >= distinct) to_batch[b] = 0;
    if (b == 0) *compact_size = distinct;
  });
  ForEach(device, batch, [=] HOST_DEVICE(int64_t b) {
    if (shared[b] != b) to_compact[b] = to_compact[shared[b]];
  });
}

template <class Device>
void TakeRows(const Device& device, const Tensor& out, const Tensor& source, const Tensor& index) {
  const int32_t* ids = index.as<int32_t>();
  const int64_t rows = source.dim(0);
  GatherRows(device, out, 1, source, [=] HOST_DEVICE(int64_t row) { return CheckedRow(ids[row], rows); });
}

JAX_OPS_HANDLER(compact_inputs) {
  const auto operands = call.operands<4>();
  for (int i = 0; i < 3; ++i) TakeRows(device, call.results<3>()[i], operands[i], operands[3]);
}

JAX_OPS_HANDLER(uncompact_outputs) {
  const auto [compact, index] = call.operands<2>();
  TakeRows(device, call.result(), compact, index);
}

// The compact row that fills a row of the caches, or kNoRow if that belongs to another iteration.
struct LocalRows {
  const int32_t *batch_to_compact, *local_batch_size, *ite;
  int64_t compact_rows;

  HOST_DEVICE int64_t operator()(int64_t b) const {
    const int64_t local = batch_to_compact[b] - int64_t{*ite} * *local_batch_size;
    return 0 <= local && local < *local_batch_size ? CheckedRow(local, compact_rows) : kNoRow;
  }
};

// For a cache [B, ..., S, width] and a compact [C, ..., L, width]: each run of L steps is one copy. The two
// buffers differ in their pitch, so a row is the most steps that divide both.
template <class Device>
void FillSteps(const Device& device, const Tensor& cache, const Tensor& compact, LocalRows local) {
  const int64_t steps = std::gcd(cache.dim(-2), compact.dim(-2)), runs = cache.size(1, -2);
  const int64_t capacity = cache.dim(-2) / steps, length = compact.dim(-2) / steps;
  const Divider by_length(length), by_runs(runs);
  MoveRows(device, cache, compact, cache.size(0, -2) * length, steps * cache.dim(-1),
           [=] HOST_DEVICE(int64_t i) -> Move {
             const auto [run, step] = by_length(i);
             const auto [b, run_in_row] = by_runs(run);
             const int64_t c = local(b);
             return {c < 0 ? c : (c * runs + run_in_row) * length + step,
                     c == kNoRow ? kNoRow : run * capacity + step};
           });
}

// From [C, H, L, D] to [B, H, D/x, S, x], in rows of x elements. Neighbouring threads take a few chunks of
// a few steps, so that both their reads and their writes cover whole sectors.
template <class Device>
void FillChunks(const Device& device, const Tensor& cache, const Tensor& compact, LocalRows local) {
  const int64_t heads = cache.dim(1), chunks = cache.dim(2), capacity = cache.dim(3), length = compact.dim(2);
  const int group_bits = std::countr_zero<uint64_t>(chunks | 4);
  const Divider by_length(length), by_chunks(chunks), by_heads(heads);
  MoveRows(device, cache, compact, cache.size(0, 3) * length, cache.dim(4),
           [=] HOST_DEVICE(int64_t i) -> Move {
             const auto [group, step] = by_length(i >> group_bits);
             const int64_t run = group << group_bits | (i & ((1 << group_bits) - 1));
             const auto [head, chunk] = by_chunks(run);
             const auto [b, h] = by_heads(head);
             const int64_t c = local(b);
             return {c < 0 ? c : ((c * heads + h) * length + step) * chunks + chunk,
                     c == kNoRow ? kNoRow : run * capacity + step};
           });
}

JAX_OPS_HANDLER(uncompact_caches) {
  const auto [old_k, old_v, compact_k, compact_v, index, local_batch_size, ite] = call.operands<7>();
  const auto [k_cache, v_cache] = call.results<2>();
  const LocalRows local{index.as<int32_t>(), local_batch_size.as<int32_t>(), ite.as<int32_t>(),
                        compact_v.dim(0)};
  if (compact_k.rank() == k_cache.rank()) {
    FillSteps(device, k_cache, compact_k, local);
  } else {
    FillChunks(device, k_cache, compact_k, local);
  }
  FillSteps(device, v_cache, compact_v, local);
}

}  // namespace jax_ops
