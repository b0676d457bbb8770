// Between packed and padded layouts.
#include "common/handler.h"
#include "common/loops.h"
#include "common/offsets.h"

namespace jax_ops {

JAX_OPS_HANDLER(jagged_to_padded_dense) {
  const auto [values, offset_buffer, padding] = call.operands<3>();
  const Tensor padded = call.result();
  const Offsets offsets(offset_buffer, values.dim(0));
  const int64_t width = padded.dim(1);
  const auto pick = [=] HOST_DEVICE(int64_t row) -> int64_t {
    const Sequence sequence = offsets[row / width];
    return row % width < sequence.length ? sequence.start + row % width : kNoRow;
  };
  GatherRows(device, padded, 2, values, pick, Filler::From(padding));
}

JAX_OPS_HANDLER(padded_dense_to_jagged) {
  const auto [padded, offset_buffer] = call.operands<2>();
  const Tensor values = call.result();
  const Offsets offsets(offset_buffer, values.dim(0));
  const int64_t width = padded.dim(1);
  GatherRows(device, values, 1, padded, [=] HOST_DEVICE(int64_t row) -> int64_t {
    const int b = offsets.Find(row);
    const int64_t position = row - offsets.at(b);
    return b < offsets.batch && 0 <= position && position < width ? b * width + position : kNoRow;
  });
}

}  // namespace jax_ops
