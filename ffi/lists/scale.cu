#include "common/pack.cuh"
#include "lists/table.cuh"

namespace jax_ops {
namespace {

constexpr int kThreads = 256, kInFlight = 4;

template <class T>
constexpr int kVector = 16 / sizeof(T);
template <class T>
constexpr int kBlockElements = kThreads * kInFlight * kVector<T>;

template <class T>
__global__ void __launch_bounds__(kThreads)
    ScaleKernel(const __grid_constant__ Table<ScaleMember> table, const float* factor_at) {
  const auto [member, block] = table.Find();
  const int64_t first = int64_t{block} * kBlockElements<T>;
  const T* x = static_cast<const T*>(member.x) + first;
  T* out = static_cast<T*>(member.out) + first;
  const int count = min(int64_t{kBlockElements<T>}, member.count - first);
  const int vectors = AddressBits(x, out) % 16 ? 0 : count / kVector<T>;
  const float factor = *factor_at;

  Pack<T, kVector<T>> packs[kInFlight];
#pragma unroll
  for (int i = 0, at = threadIdx.x; i < kInFlight; ++i, at += kThreads) {
    if (at < vectors) packs[i] = LoadPack<kVector<T>>(x + at * kVector<T>);
  }
#pragma unroll
  for (int i = 0, at = threadIdx.x; i < kInFlight; ++i, at += kThreads) {
    if (at >= vectors) break;
    float values[kVector<T>];
#pragma unroll
    for (int j = 0; j < kVector<T>; ++j) values[j] = packs[i][j] * factor;
    Store(out + at * kVector<T>, values);
  }
  for (int at = vectors * kVector<T> + threadIdx.x; at < count; at += kThreads) out[at] = T(x[at] * factor);
}

}  // namespace

void Run(const Cuda& cuda, const FloatList<ScaleMember>& op) {
  DispatchFloat(op.like, [&]<class T> {
    const auto blocks_of = [](const ScaleMember& member) { return CeilDiv(member.count, kBlockElements<T>); };
    LaunchList(cuda, ScaleKernel<T>, op.members, blocks_of, {.threads = kThreads}, op.factor);
  });
}

}  // namespace jax_ops
