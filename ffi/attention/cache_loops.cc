#include "common/handler.h"
#include "common/loops.h"

namespace jax_ops {

JAX_OPS_HANDLER(kv_append) {
  const auto [cache, rows, length_buffer] = call.operands<3>();
  const int32_t* lengths = length_buffer.as<int32_t>();
  const int64_t capacity = cache.dim(1), count = rows.dim(1);
  UpdateRows(device, call.result(), rows, 2, [=] HOST_DEVICE(int64_t row) -> int64_t {
    const int64_t b = row / count, slot = lengths[b] + row % count;
    return lengths[b] >= 0 && slot < capacity ? b * capacity + slot : kNoRow;
  });
}

}  // namespace jax_ops
