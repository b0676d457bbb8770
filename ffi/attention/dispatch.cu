// Chooses the CUDA kernels for a problem.
#include "attention/kernels.h"
#include "common/launch.cuh"

namespace jax_ops {
namespace {

bool FitsTensorCores(const Attention& op) {
  return op.q.buffer.type != Type::kFloat32 && 0 < op.head_size && op.head_size <= kLargestTensorCoreHead;
}

bool FitsHopper(const Cuda& cuda, const Attention& op, std::initializer_list<Heads> buffers) {
  return cuda.capability == 90 && FitsTensorCores(op) && op.layout.query_rows() > 0 &&
         op.layout.key_rows() > 0 && std::ranges::all_of(buffers, &Heads::is_aligned);
}

// The Hopper gradients pad such heads to 64, and their two warpgroups hide little of a short job's latency.
bool IsShortAndNarrow(const Attention& op) {
  return op.head_size <= 32 && op.layout.query_rows() < int64_t{kTileRows} * op.layout.size();
}

__global__ void RoundSums(TableGradients tables, int64_t count) {
  if (GlobalThread() < count) tables.results[GlobalThread()] = tables.sums[GlobalThread()].value();
}

}  // namespace

void Run(const Cuda& cuda, const Attention& op) {
  if (FitsHopper(cuda, op, {op.q, op.k, op.v, op.out})) return AttendOnHopper(cuda, op);
  Require(op.out.buffer.type != Type::kFloat8, "only the Hopper kernel writes float8");
  Cuda unchained = cuda;  // only the Hopper kernel waits for its predecessor by itself
  unchained.chained = false;
  FitsTensorCores(op) ? AttendWithMma(unchained, op) : AttendExactly(unchained, op);
}

// Each kernel makes two passes. The first owns queries: it writes d_q, the tables' sums and the queries'
// states. The second owns keys, visits the queries of their whole group, and writes d_k and d_v. So no float
// is summed across blocks, and every call gives the same bits.
void Run(const Cuda& cuda, const AttentionBackward& op) {
  constexpr int kThreads = 128;
  const int64_t sums = int64_t{op.heads} * op.d_tables.columns;
  cuda.Fill(op.counter, 0,
            reinterpret_cast<char*>(op.d_tables.sums + sums) - reinterpret_cast<char*>(op.counter));
  if (FitsHopper(cuda, op, {op.q, op.k, op.v, op.out, op.d_out, op.d_q, op.d_k, op.d_v}) &&
      !IsShortAndNarrow(op)) {
    DifferentiateOnHopper(cuda, op);
  } else {
    FitsTensorCores(op) ? DifferentiateWithMma(cuda, op) : DifferentiateExactly(cuda, op);
  }
  Launch(cuda, RoundSums, {CeilDiv(sums, kThreads), kThreads}, op.d_tables, sums);
}

}  // namespace jax_ops
