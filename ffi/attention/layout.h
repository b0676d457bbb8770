// Where the sequences lie among the rows of the queries and of the keys: packed, padded or in segments.
// Each layout is a list of spans that covers all rows, so the kernels need not tell the three apart.
#pragma once

#include "attention/variant.h"
#include "common/offsets.h"

namespace jax_ops {

// One sequence's queries or keys, and the rows after them that belong to no sequence.
struct Extent {
  int start, length, padding;
};

struct Span {
  Extent queries, keys;
  int shift;  // query i stands at position i + shift among the keys
};

class Layout {
 public:
  Layout() = default;

  // The last query stands at the last key.
  static Layout Packed(const Offsets& queries, const Offsets& keys) {
    Layout layout(queries.capacity, keys.capacity);
    layout.packed_queries_ = queries, layout.packed_keys_ = keys;
    layout.spans_ = queries.batch + 2;  // the rows before the first offset, and those after the last
    return layout;
  }

  // [batch, width] on both sides, where the first query stands at the first key. All three tensors are
  // optional. With segment ids, the widths are equal and the layout awaits SetRuns.
  static Layout Padded(int64_t batch, int64_t query_width, int64_t key_width, const Tensor& query_lengths,
                       const Tensor& key_lengths, const Tensor& segment_ids) {
    Require(!segment_ids || query_width == key_width, "segments need as many keys as queries");
    Layout layout(batch * query_width, batch * key_width);
    layout.query_width_ = query_width, layout.key_width_ = key_width;
    layout.query_lengths_ = query_lengths.as<int32_t>(), layout.key_lengths_ = key_lengths.as<int32_t>();
    layout.segment_ids_ = segment_ids.as<int32_t>();
    layout.spans_ = batch;
    return layout;
  }

  HOST_DEVICE int query_rows() const { return query_rows_; }
  HOST_DEVICE int key_rows() const { return key_rows_; }

  HOST_DEVICE bool has_segments() const { return segment_ids_ != nullptr; }
  HOST_DEVICE bool StartsRun(int row) const {
    return (row % query_width_ == 0) | (segment_ids_[row] != segment_ids_[row > 0 ? row - 1 : 0]);
  }
  // `starts` lists the `count` rows for which StartsRun holds, in order.
  HOST_DEVICE void SetRuns(const int* starts, int count) { run_starts_ = starts, spans_ = count; }

  HOST_DEVICE int size() const { return spans_; }

  HOST_DEVICE Span operator[](int i) const {
    if (packed_queries_.data) {
      const Extent queries = PackedExtent(packed_queries_, i), keys = PackedExtent(packed_keys_, i);
      return {queries, keys, keys.length - queries.length};
    }
    if (!has_segments()) {
      return {PaddedExtent(query_lengths_, i, query_width_, {0, query_width_}),
              PaddedExtent(key_lengths_, i, key_width_, {0, key_width_}), 0};
    }
    const int start = run_starts_[i], rows = (i + 1 < spans_ ? run_starts_[i + 1] : query_rows_) - start;
    if (segment_ids_[start] == 0) return {{start, 0, rows}, {start, 0, rows}, 0};
    const int b = start / query_width_;
    const Range run{start % query_width_, start % query_width_ + rows};
    return {PaddedExtent(query_lengths_, b, query_width_, run),
            PaddedExtent(key_lengths_, b, key_width_, run), 0};
  }

 private:
  Layout(int64_t query_rows, int64_t key_rows) : query_rows_(query_rows), key_rows_(key_rows) {
    Require(std::max(query_rows, key_rows) < Window::kUnbounded, "attention takes fewer than 2^29 tokens");
  }

  HOST_DEVICE static Extent PackedExtent(const Offsets& offsets, int i) {
    if (i == offsets.batch) return {0, 0, static_cast<int>(offsets.at(0))};
    if (i > offsets.batch) {
      return {static_cast<int>(offsets.total()), 0, static_cast<int>(offsets.capacity - offsets.total())};
    }
    const Sequence sequence = offsets[i];
    return {static_cast<int>(sequence.start), sequence.length, 0};
  }

  HOST_DEVICE static Extent PaddedExtent(const int32_t* lengths, int b, int width, Range run) {
    const int end = lengths ? Clamp(lengths[b], run.begin, run.end) : run.end;
    return {b * width + run.begin, end - run.begin, run.end - end};
  }

  int query_rows_ = 0, key_rows_ = 0, spans_ = 0;
  Offsets packed_queries_, packed_keys_;
  int query_width_ = 0, key_width_ = 0;
  const int32_t *query_lengths_ = nullptr, *key_lengths_ = nullptr, *segment_ids_ = nullptr;
  const int* run_starts_ = nullptr;
};

}  // namespace jax_ops
