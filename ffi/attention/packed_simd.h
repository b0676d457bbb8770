// Packed attention on the CPU: a task is one head of a run of queries from one sequence.
#include "attention/head_simd.h"

struct PackedRules {
  int64_t first_position;  // of the run's first query, among the keys
  int64_t keys;
  float scale, slope;
  bool causal;
  Dropout dropout;
  uint32_t row_seeds[HeadAttention::kMaxQueries];

  int64_t KeysSeen(int query) const { return causal ? std::min(keys, first_position + query + 1) : keys; }
  bool IsUnused(int64_t) const { return false; }

  SIMD_INLINE Floats Score(Floats products, int query, int64_t key) const {
    if (!causal && slope == 0) return products * scale;
    const Ints distance = LaneNumbers() + static_cast<int>(first_position + query - key);
    const Floats scores = products * scale - slope * Abs(__builtin_convertvector(distance, Floats));
    return causal ? (distance < 0 ? -INFINITY : scores) : scores;
  }

  SIMD_INLINE Floats Drop(Floats weights, int query, int64_t key) const {
    if (!dropout) return weights;
    float factors[kLanes];
    for (int i = 0; i < kLanes; ++i) factors[i] = dropout.Keeps(row_seeds[query + i], key) * dropout.boost;
    return weights * Load(factors);
  }
};

// The queries of sequence `b` from `first` on, as many as HeadAttention takes.
template <class T>
void AttendRun(const Attention& op, int b, int head, int64_t first, HeadAttention& attention) {
  const Sequence queries = op.queries[b], keys = op.keys[b];
  const int64_t row = queries.start + first;
  const int64_t count = std::min<int64_t>(HeadAttention::kMaxQueries, queries.length - first);
  PackedRules rules{first + keys.length - queries.length,        keys.length, op.scale,
                    op.slopes ? Weights<T>(op.slopes)[head] : 0, op.causal,   op.dropout};
  for (int i = 0; op.dropout && i < count; ++i) rules.row_seeds[i] = op.dropout.RowSeed(head, row + i);

  attention.Attend<T>({op.q.at<T>(row, head), op.q.row_stride(), count},
                      {op.k.at<T>(keys.start, head / op.group), op.k.row_stride(), keys.length},
                      {op.v.at<T>(keys.start, head / op.group), op.v.row_stride(), keys.length},
                      {op.out.at<T>(row, head), op.out.row_stride(), count}, rules);
  for (int i = 0; op.log_sum_exp && i < count; ++i) {
    op.log_sum_exp[head * op.queries.capacity + row + i] = attention.LogSumExp(i);
  }
}

void AttendPacked(const Cpu& cpu, const Attention& op) {
  // Tasks go by sequence, then head, then run, so that neighbours share keys.
  std::vector<int64_t> first_tasks = {0};
  int64_t pairs = 0;
  for (int b = 0; b < op.queries.batch; ++b) {
    const int64_t length = op.queries[b].length;
    first_tasks.push_back(first_tasks.back() + CeilDiv(length, HeadAttention::kMaxQueries) * op.heads);
    pairs += length * op.keys[b].length * op.heads;
  }
  const int64_t tasks = first_tasks.back();
  if (tasks == 0) return;

  cpu.ParallelFor(
      tasks, Cpu::Grain(pairs / tasks * op.head_size / 32 + 512), [&](int64_t begin, int64_t end) {
        HeadAttention attention(op.head_size, op.head_size);
        for (int64_t task = begin; task < end; ++task) {
          const int b = std::ranges::upper_bound(first_tasks, task) - first_tasks.begin() - 1;
          const int64_t runs = (first_tasks[b + 1] - first_tasks[b]) / op.heads,
                        index = task - first_tasks[b];
          DispatchFloat(op.q.buffer, [&]<class T> {
            AttendRun<T>(op, b, index / runs, index % runs * HeadAttention::kMaxQueries, attention);
          });
        }
      });
}
