// A table's gradient without atomics: the rows are sorted by id, and each id's run is summed in that order.
// A frequent id, such as token type 0, would be one long chain of loads, so whole chunks are summed first.
#include <cub/device/device_radix_sort.cuh>

#include "common/loops.h"
#include "embedding/lookup_backward.h"

namespace jax_ops {
namespace {

constexpr int kChunk = 64;

struct SortedRows {
  const float* rows;
  const int* order;
  int64_t width;

  __device__ float Sum(int begin, int end, int64_t column) const {
    float sum = 0;
#pragma unroll 4
    for (int i = begin; i < end; ++i) sum += rows[order[i] * width + column];
    return sum;
  }
};

// Hands out aligned pieces of the workspace.
struct Arena {
  char* next;
  int64_t bytes;

  template <class T>
  T* Take(int64_t count) {
    const int64_t size = CeilDiv<int64_t>(count * sizeof(T), 256) * 256;
    Require((bytes -= size) >= 0, "the workspace is too small");
    return reinterpret_cast<T*>(std::exchange(next, next + size));
  }
};

}  // namespace

void Run(const Cuda& cuda, const LookupBackward& op) {
  Require(op.ids.size() < (1 << 30) && op.d_table.dim(0) < (1 << 30), "there are more than 2^30 ids or rows");
  const int count = op.ids.size(), height = op.d_table.dim(0);
  const int64_t width = op.d_table.dim(1);
  if (count == 0) return cuda.Fill(op.d_table.data, 0, op.d_table.bytes());

  Arena arena{static_cast<char*>(op.workspace.data), op.workspace.bytes()};
  cub::DoubleBuffer<uint32_t> keys(arena.Take<uint32_t>(count), arena.Take<uint32_t>(count));
  cub::DoubleBuffer<int> order(arena.Take<int>(count), arena.Take<int>(count));
  int* starts = arena.Take<int>(height + 1);
  float* chunks = arena.Take<float>(count / kChunk * width);

  // Ids outside the table become `height`, and sort to the end.
  ForEach(cuda, count,
          [=, ids = op.ids.as<uint32_t>(), key = keys.Current(), row = order.Current()] __device__(int i) {
            key[i] = min(ids[i], uint32_t(height)), row[i] = i;
          });
  size_t scratch_bytes = 0;
  const auto sort = [&](void* scratch) {
    Check(cub::DeviceRadixSort::SortPairs(scratch, scratch_bytes, keys, order, count, 0,
                                          std::bit_width<uint32_t>(height), cuda.stream));
  };
  sort(nullptr);
  sort(arena.Take<char>(scratch_bytes));

  const uint32_t* ids = keys.Current();
  ForEach(cuda, height + 1, [=] __device__(uint32_t id) {
    int low = 0;
    for (int high = count; low < high;) {
      const int middle = (low + high) / 2;
      ids[middle] < id ? low = middle + 1 : high = middle;
    }
    starts[id] = low;
  });

  const SortedRows rows{op.rows.as<float>(), order.Current(), width};
  ForEach(cuda, count / kChunk * width, [=] __device__(int64_t i) {
    const int begin = i / width * kChunk;
    if (ids[begin] == ids[begin + kChunk - 1]) chunks[i] = rows.Sum(begin, begin + kChunk, i % width);
  });
  ForEach(cuda, height * width, [=, d_table = op.d_table.as<float>()] __device__(int64_t i) {
    const int64_t id = i / width, column = i - id * width;
    const int begin = starts[id], end = starts[id + 1];
    const int head_end = min(end, CeilDiv(begin, kChunk) * kChunk),
              tail = max(head_end, end / kChunk * kChunk);
    float sum = rows.Sum(begin, head_end, column);
#pragma unroll 4
    for (int at = head_end; at < tail; at += kChunk) sum += chunks[at / kChunk * width + column];
    d_table[i] = sum + rows.Sum(tail, end, column);
  });
}

}  // namespace jax_ops
