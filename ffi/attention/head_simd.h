// Attention of a few queries of one head, with an online softmax.
//
// Each query has a lane of its own: queries, scores and results are all held transposed, as panels. So the
// softmax never reduces across lanes, keys and values need no transposing, and the head size can be anything.

class HeadAttention {
  static constexpr int kPanels = 4, kKeyBlock = 64, kStep = 4;

 public:
  static constexpr int kMaxQueries = kPanels * kPanel;

  HeadAttention(int64_t key_size, int64_t value_size)
      : key_size_(key_size),
        value_size_(value_size),
        key_stride_(WholeVectors(key_size)),
        value_stride_(WholeVectors(value_size)),
        queries_(kMaxQueries * key_stride_),
        results_(kMaxQueries * value_stride_),
        keys_(kKeyBlock * key_stride_),
        values_(kKeyBlock * value_stride_) {}

  // `rules` says what sets one kind of attention apart. Its vectors hold kLanes queries, from `query` on.
  //   KeysSeen(query, count)       a Range that holds all the keys that these queries see
  //   IsUnused(key)                whether all the queries ignore a key in that range, which may hold NaN
  //   Score(products, query, key)  the softmax's input: -inf where the key is hidden
  //   Drop(weights, query, key)    the weights that the values get
  //   sink                         one more logit, which has no value; -inf for none
  template <class T, class Rules>
  void Attend(Rows<const T> q, Rows<const T> k, Rows<const T> v, Rows<T> out, const Rules& rules) {
    for (int first = 0; first < q.count; first += kPanel) {
      PackTransposed(q.data + first * q.stride, q.stride, q.count - first, key_size_,
                     queries_ + first * key_stride_);
      std::fill_n(results_ + first * value_stride_, kPanel * value_stride_, 0.f);
    }
    for (Floats& top : tops_) top = Splat(rules.sink);
    for (Floats& total : totals_) total = Splat(rules.sink == -INFINITY ? 0 : 1);

    const Range all_seen = rules.KeysSeen(0, q.count);
    for (int64_t key = all_seen.begin; key < all_seen.end; key += kKeyBlock) {
      const int keys = std::min<int64_t>(kKeyBlock, all_seen.end - key);
      for (int i = 0; i < keys; ++i) {
        Widen(k.data + (key + i) * k.stride, key_size_, keys_ + i * key_stride_);
        Widen(v.data + (key + i) * v.stride, value_size_, values_ + i * value_stride_);
        if (rules.IsUnused(key + i)) std::fill_n(values_ + i * value_stride_, value_size_, 0.f);
      }
      std::fill_n(keys_ + keys * key_stride_, (CeilDiv(keys, kStep) * kStep - keys) * key_stride_, 0.f);
      for (int first = 0; first < q.count; first += kPanel) {
        const Range seen = rules.KeysSeen(first, kPanel);
        const int begin = Clamp<int64_t>(seen.begin - key, 0, keys),
                  end = Clamp<int64_t>(seen.end - key, 0, keys);
        if (begin < end) Accumulate(first, key, {begin / kStep * kStep, end}, rules);
      }
    }
    for (int first = 0; first < q.count; first += kLanes) Write(first, out);
  }

  float LogSumExp(int query) const {
    return tops_[query / kLanes][query % kLanes] + std::log(totals_[query / kLanes][query % kLanes]);
  }

 private:
  // Adds a `slice` of the block of keys at `block_start` to the panel of queries that starts at `first`.
  template <class Rules>
  void Accumulate(int first, int block_start, Range slice, const Rules& rules) {
    const int first_key = block_start + slice.begin, keys = slice.size();
    const float *key_rows = keys_ + slice.begin * key_stride_,
                *value_rows = values_ + slice.begin * value_stride_;
    Floats weights[kKeyBlock][kPanelVectors], decay[kPanelVectors];
    for (int key = 0; key < keys; key += kStep) {
      Floats products[kStep][kPanelVectors] = {};
      MultiplyPanel(key_rows + key * key_stride_, key_stride_, 1, queries_ + first * key_stride_, key_size_,
                    products);
      for (int i = 0; i < kStep; ++i)
        weights[key + i][0] = products[i][0], weights[key + i][1] = products[i][1];
    }

    for (int part = 0; part < kPanelVectors; ++part) {
      const int query = first + part * kLanes;
      const Floats old_top = tops_[query / kLanes];
      Floats top = old_top, total = {};
      for (int key = 0; key < keys; ++key) {
        weights[key][part] = rules.Score(weights[key][part], query, first_key + key);
        top = Max(weights[key][part], top);
      }
      const Floats shift = top == -INFINITY ? 0 : top;
      for (int key = 0; key < keys; ++key) {
        const Floats weight = Exp(weights[key][part] - shift);
        total += weight;
        weights[key][part] = rules.Drop(weight, query, first_key + key);
      }
      decay[part] = Exp(old_top - shift);
      tops_[query / kLanes] = top;
      totals_[query / kLanes] = totals_[query / kLanes] * decay[part] + total;
    }

    for (int64_t column = 0; column < value_size_; column += kStep) {
      Floats sums[kStep][kPanelVectors] = {};
      MultiplyPanel(value_rows + column, 1, value_stride_, reinterpret_cast<float*>(weights), keys, sums);
      float* results = results_ + first * value_stride_ + column * kPanel;
      for (int i = 0; i < kStep; ++i) {
        for (int part = 0; part < kPanelVectors; ++part, results += kLanes) {
          Store(results, Load(results) * decay[part] + sums[i][part]);
        }
      }
    }
  }

  template <class T>
  void Write(int first, Rows<T> out) const {
    const float* results = results_ + first / kPanel * kPanel * value_stride_ + first % kPanel;
    const Floats total = totals_[first / kLanes], share = total == 0 ? 0 : 1 / total;
    for (int64_t column = 0; column < value_size_; column += kLanes) {
      Floats square[kLanes];
      for (int i = 0; i < kLanes; ++i) square[i] = Load(results + (column + i) * kPanel) * share;
      Transpose(square);
      for (int i = 0; i < std::min<int64_t>(kLanes, out.count - first); ++i) {
        Store(out.data + (first + i) * out.stride + column, square[i], value_size_ - column);
      }
    }
  }

  int64_t key_size_, value_size_, key_stride_, value_stride_;
  Scratch queries_, results_, keys_, values_;
  Floats tops_[kMaxQueries / kLanes], totals_[kMaxQueries / kLanes];
};
