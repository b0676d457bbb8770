// Chooses the forward kernel.
#include "attention/forward.cuh"

namespace jax_ops {

void Run(const Cuda& cuda, const Attention& op) {
  const bool aligned =
      op.q.buffer.aligned() && op.k.buffer.aligned() && op.v.buffer.aligned() && op.out.buffer.aligned();
  Cuda unchained = cuda;  // only the Hopper kernel waits for its predecessor by itself
  unchained.chained = false;
  const bool is_small_head = op.head_size == 32 || op.head_size == 64;
  if (op.q.buffer.type == Type::kFloat32 || !aligned || !(is_small_head || op.head_size == 128)) {
    AttendExactly(unchained, op);
  } else if (cuda.capability == 90 && is_small_head && HasPlainScores(op) && op.keys.capacity > 0) {
    AttendOnHopper(cuda, op);
  } else {
    AttendWithMma(unchained, op);
  }
}

}  // namespace jax_ops
