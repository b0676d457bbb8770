#include "common/handler.h"
#include "common/loops.h"
#include "common/offsets.h"

namespace jax_ops {

JAX_OPS_HANDLER(bert_unpack_start_end_logits) {
  const auto [logits, offset_buffer, fill] = call.operands<3>();
  const Offsets offsets(offset_buffer, logits.dim(0));
  for (int side = 0; side < 2; ++side) {
    const Tensor out = call.results<2>()[side];
    const int64_t width = out.dim(1);
    const auto pick = [=] HOST_DEVICE(int64_t i) -> int64_t {
      const Sequence sequence = offsets[i / width];
      return i % width < sequence.length ? 2 * (sequence.start + i % width) + side : kNoRow;
    };
    GatherRows(device, out, 2, logits, pick, Filler::From(fill));
  }
}

}  // namespace jax_ops
