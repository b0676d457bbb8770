// Attention on the CPU: a task is one head of a run of queries from one sequence.
#include "attention/head_simd.h"

// A Variant, for HeadAttention.
struct VariantRules {
  int first_position;  // of the run's first query, among the keys
  int keys;
  Window window;
  bool hides_keys, only_scales;
  Scoring scoring;
  float sink;
  Dropout dropout;
  uint32_t row_seeds[HeadAttention::kMaxQueries];

  Range KeysSeen(int query, int count) const { return window.Seen(first_position + query, count, keys); }
  bool IsUnused(int) const { return false; }

  SIMD_INLINE Floats Score(Floats products, int query, int key) const {
    if (only_scales && !hides_keys) return products * scoring.scale;
    const int first_ahead = key - first_position - query;
    const Floats scores = only_scales ? products * scoring.scale : Changed(products, first_ahead);
    const Ints ahead = first_ahead - LaneNumbers();
    return Words(ahead - window.Begin(0)) < uint32_t(window.End(0) - window.Begin(0)) ? scores : -INFINITY;
  }

  SIMD_INLINE Floats Drop(Floats weights, int query, int key) const {
    if (!dropout) return weights;
    float factors[kLanes];
    for (int i = 0; i < kLanes; ++i) factors[i] = dropout.Keeps(row_seeds[query + i], key) * dropout.boost;
    return weights * Load(factors);
  }

  // The steps of Scoring, each over all lanes.
  SIMD_INLINE Floats Changed(Floats products, int first_ahead) const {
    const bool is_capped = scoring.softcap > 0;
    float scores[kLanes];
    Store(scores,
          is_capped ? scoring.softcap * Tanh(products * scoring.CapArgument(1)) : products * scoring.scale);
#pragma GCC unroll 1  // or it is unrolled before it can be vectorised
    for (int i = 0; i < kLanes; ++i)
      scores[i] = Scoring::WithAlibi(scores[i], scoring.slope, first_ahead - i);
    if (scoring.relative_bias) {
      for (int i = 0; i < kLanes; ++i) scores[i] += scoring.Bias(first_ahead - i);
    }
    return Load(scores);
  }
};

// The queries of `span` from `first` on, as many as HeadAttention takes.
template <class T>
void AttendRun(const Attention& op, const Span& span, int head, int first, HeadAttention& attention) {
  const auto& [queries, keys, shift] = span;
  const int64_t row = queries.start + first;
  const int count = std::min(HeadAttention::kMaxQueries, queries.length - first), position = first + shift;
  const Window& window = op.variant.window;
  VariantRules rules{
      .first_position = position,
      .keys = keys.length,
      .window = window,
      .hides_keys = window.Begin(position + count - 1) > 0 || window.End(position) < keys.length,
      .only_scales = op.variant.only_scales(),
      .scoring = op.variant.scoring(head),
      .sink = op.variant.sink(head),
      .dropout = op.dropout};
  for (int i = 0; op.dropout && i < count; ++i) rules.row_seeds[i] = op.dropout.RowSeed(head, row + i);

  attention.Attend<T>({op.q.at<T>(row, head), op.q.row_stride, count},
                      {op.k.at<T>(keys.start, head / op.group), op.k.row_stride, keys.length},
                      {op.v.at<T>(keys.start, head / op.group), op.v.row_stride, keys.length},
                      {op.out.at<T>(row, head), op.out.row_stride, count}, rules);
  for (int i = 0; op.log_sum_exp && i < count; ++i) {
    op.log_sum_exp[(row + i) * op.heads + head] = attention.LogSumExp(i);
  }
}

void AttendSpans(const Cpu& cpu, const Attention& op, const std::vector<Span>& spans) {
  // Tasks go by sequence, then head, then run, so that neighbours share keys.
  const int window_size = op.variant.window.End(0) - op.variant.window.Begin(0);
  std::vector<int64_t> first_tasks = {0};
  int64_t pairs = 0;
  for (const Span& span : spans) {
    const int64_t length = span.queries.length;
    first_tasks.push_back(first_tasks.back() + CeilDiv(length, HeadAttention::kMaxQueries) * op.heads);
    pairs += length * std::min(span.keys.length, window_size) * op.heads;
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
            AttendRun<T>(op, spans[b], index / runs, index % runs * HeadAttention::kMaxQueries, attention);
          });
        }
      });
}
