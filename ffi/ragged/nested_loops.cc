// Arithmetic on ragged batches, and what is derived from their offsets.
#include "common/fill_spans.h"
#include "common/handler.h"
#include "common/loops.h"
#include "common/scan.h"
#include "common/sum_rows.h"
#include "ragged/corner_softmax.h"

namespace jax_ops {

JAX_OPS_HANDLER(nested_add) {
  const auto [x, y, real_buffer] = call.operands<3>();
  const bool* real = real_buffer.as<bool>();
  SumRows(device, call.result(), 1, {x, y},
          [=] HOST_DEVICE(int64_t row) { return real[row] ? Picks{row, row} : Picks{}; });
}

JAX_OPS_HANDLER(zero_spare_rows) {
  const auto [values, real_buffer] = call.operands<2>();
  const bool* real = real_buffer.as<bool>();
  MoveRows(device, call.result(), values, values.dim(0), values.size(1),
           [=] HOST_DEVICE(int64_t row) { return Move{kNoRow, real[row] ? kNoRow : row}; });
}

JAX_OPS_HANDLER(nested_softmax) {
  const auto [scores, lengths] = call.operands<2>();
  Run(device, CornerSoftmax{scores, lengths, call.result()});
}

JAX_OPS_HANDLER(batch_offsets) {
  constexpr int64_t kLargest = INT32_MAX;
  const auto [size_buffer] = call.operands<1>();
  const int32_t* sizes = size_buffer.as<int32_t>();
  int32_t* offsets = call.result().as<int32_t>();
  const int64_t batch = size_buffer.dim(0), rank = size_buffer.size(1);
  const auto product = [=] HOST_DEVICE(int64_t, int64_t b) {
    int64_t count = b < batch;
    for (int64_t axis = 0; count && axis < rank; ++axis)
      count = Clamp(count * sizes[b * rank + axis], 0, kLargest);
    return count;
  };
  Scan(device, 1, call.result().size(), product,
       [=] HOST_DEVICE(int64_t, int64_t b, int64_t before, int64_t) {
         offsets[b] = Clamp(before, 0, kLargest);
       });
}

JAX_OPS_HANDLER(nested_to_mask) {
  const auto [offset_buffer] = call.operands<1>();
  const int32_t* offsets = offset_buffer.as<int32_t>();
  const int64_t width = call.result().dim(1);
  FillSpans(device, call.result(), Filler{true},
            [=] HOST_DEVICE(int64_t b) { return ColumnSpan{int64_t{offsets[b + 1]} - offsets[b], width}; });
}

}  // namespace jax_ops
