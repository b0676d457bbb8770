// Rearrangements of a padded batch.
#include "common/handler.h"
#include "common/loops.h"
#include "gpt/length_sum.h"

namespace jax_ops {

JAX_OPS_HANDLER(transpose_axis01) {
  const auto [x, skip_buffer] = call.operands<2>();
  const int32_t* skip = skip_buffer.as<int32_t>();
  const int64_t height = x.dim(0), width = x.dim(1);
  const Divider by_length(call.result().dim(1));
  GatherRows(device, call.result(), 2, x, [=] HOST_DEVICE(int64_t row) -> int64_t {
    const auto [j, i] = by_length(row);
    const int64_t from = i + (skip ? skip[j] : 0);
    return 0 <= from && from < height ? from * width + j : kNoRow;
  });
}

JAX_OPS_HANDLER(last_token_hidden_state) {
  const auto [hidden, length_buffer] = call.operands<2>();
  const int32_t* lengths = length_buffer.as<int32_t>();
  const int64_t width = hidden.dim(1);
  GatherRows(device, call.result(), 1, hidden, [=] HOST_DEVICE(int64_t b) -> int64_t {
    if (lengths[b] == 0) return kNoRow;
    return 0 < lengths[b] && lengths[b] <= width ? b * width + lengths[b] - 1 : kBadRow;
  });
}

JAX_OPS_HANDLER(tile_gpt_inputs) {
  const auto [ids, length_buffer, prompt_buffer] = call.operands<3>();
  const auto results = call.results<3>();
  const int32_t *lengths = length_buffer.as<int32_t>(), *prompts = prompt_buffer.as<int32_t>();
  int32_t *tiled_lengths = results[1].as<int32_t>(), *tiled_prompts = results[2].as<int32_t>();
  const Divider by_beams(results[0].dim(1));
  GatherRows(device, results[0], 2, ids, [=] HOST_DEVICE(int64_t beam) { return by_beams(beam).quotient; });
  ForEach(device, results[1].size(), [=] HOST_DEVICE(int64_t beam) {
    const int64_t b = by_beams(beam).quotient;
    tiled_lengths[beam] = lengths[b];
    tiled_prompts[beam] = prompts ? prompts[b] : 0;
  });
}

JAX_OPS_HANDLER(sum_length_dimension) {
  const auto [x, lengths] = call.operands<2>();
  Run(device, LengthSum{x, lengths, call.result()});
}

}  // namespace jax_ops
