// Attention's gradients on the CPU. A task is one key/value head of one sequence: it keeps the sums for all
// its keys, and passes the queries of the group over them a panel at a time.

constexpr int kKeyBlock = 64, kStep = 4;

// out[rows, kPanel] += left[rows, depth] * panel. It runs on to a multiple of kStep rows.
void AddProduct(float* out, int64_t out_stride, int64_t rows, const float* left, int64_t row_stride,
                int64_t depth_stride, const float* panel, int64_t depth) {
  for (int64_t row = 0; row < rows; row += kStep) {
    Floats sums[kStep][kPanelVectors] = {};
    MultiplyPanel(left + row * row_stride, row_stride, depth_stride, panel, depth, sums);
    for (int i = 0; i < kStep * kPanelVectors; ++i) {
      float* to = out + (row + i / kPanelVectors) * out_stride + i % kPanelVectors * kLanes;
      Store(to, Load(to) + sums[i / kPanelVectors][i % kPanelVectors]);
    }
  }
}

// What one head of one sequence adds to the gradients of the variant's tables.
class TableTerms {
 public:
  // No key lies further ahead of a query, or behind one, than `aheads` says.
  TableTerms(const Scoring& scoring, Range aheads)
      : first_entry_(scoring.Clipped(aheads.begin)),
        bias_(scoring.relative_bias ? scoring.Clipped(aheads.end) - first_entry_ + 1 : 0) {}

  void AddScore(const Scoring& scoring, int query, int ahead, const ScoreGradient& gradient) {
    Query& sums = queries_[query];
    sums.slope.Add(gradient.probability, gradient.d_score, ahead);
    sums.d_score_sum += gradient.d_score;
    if (!scoring.relative_bias) return;
    const int entry = scoring.Clipped(ahead) - first_entry_;
    bias_[entry] += gradient.d_score;
    if (entry == 0) {
      sums.first_entry_probability += gradient.probability;
    } else if (entry == std::ssize(bias_) - 1) {
      sums.last_entry_probability += gradient.probability;
    }
  }

  // The rounding in delta counts where one term has most of a row's weight: the sink, or an end of the bias.
  void FinishQuery(int query, QueryState state) {
    const Query sums = std::exchange(queries_[query], {});
    const float remainder = state.Remainder(sums.d_score_sum);
    state.delta += remainder;
    slope_ += sums.slope.value(remainder);
    sink_ += state.d_sink();
    if (bias_.empty()) return;
    bias_.front() -= remainder * sums.first_entry_probability;
    bias_.back() -= remainder * sums.last_entry_probability;
  }

  void AddTo(const TableGradients& tables, int head) const {
    tables.slope(head).Add(slope_);
    tables.sink(head).Add(sink_);
    for (int i = 0; i < std::ssize(bias_); ++i) tables.bias(head, first_entry_ + i).Add(bias_[i]);
  }

 private:
  struct Query {
    SlopeTerm slope;
    float d_score_sum = 0, first_entry_probability = 0, last_entry_probability = 0;
  };

  Query queries_[kPanel];
  int first_entry_;
  std::vector<double> bias_;
  double slope_ = 0, sink_ = 0;
};

class HeadGradients {
 public:
  HeadGradients(const AttentionBackward& op, const Span& span, int key_head)
      : op_(op),
        queries_(span.queries),
        keys_(span.keys),
        shift_(span.shift),
        key_head_(key_head),
        width_(CeilDiv(op.head_size, kPanel) * kPanel) {
    for (Side& side : sides_) {
      side.keys = side.sums = std::vector<float>(CeilDiv(keys_.length, kStep) * kStep * width_);
      side.transposed = side.columns = std::vector<float>(kPanel * width_);
    }
  }

  template <class T>
  void Run() {
    for (int64_t i = 0; i < keys_.length; ++i) {
      Widen(op_.k.at<T>(keys_.start + i, key_head_), op_.head_size, &sides_[0].keys[i * width_]);
      Widen(op_.v.at<T>(keys_.start + i, key_head_), op_.head_size, &sides_[1].keys[i * width_]);
    }
    for (int head = key_head_ * op_.group; head < (key_head_ + 1) * op_.group; ++head) {
      scoring_ = op_.variant.scoring(head);
      TableTerms terms(scoring_, {-(shift_ + queries_.length), keys_.length - shift_});
      for (int first = 0; first < queries_.length; first += kPanel) RunPanel<T>(head, first, terms);
      if (has_tables()) terms.AddTo(op_.d_tables, head);
    }
    for (int64_t i = 0; i < keys_.length; ++i) {
      Write(op_.d_k.at<T>(keys_.start + i, key_head_), &sides_[0].sums[i * width_], 1, op_.variant.scale);
      Write(op_.d_v.at<T>(keys_.start + i, key_head_), &sides_[1].sums[i * width_], 1, 1);
    }
  }

 private:
  // Side 0 pairs q with k, and side 1 pairs d_out with v.
  struct Side {
    std::vector<float> keys, sums;           // [keys, width]: k and d_k, or v and d_v
    std::vector<float> transposed, columns;  // the queries, as one panel [width] and as panels of columns
    float products[kKeyBlock * kPanel];      // [keys, queries]
  };

  bool has_tables() const { return op_.d_tables.columns > 0; }

  template <class T>
  void RunPanel(int head, int first, TableTerms& terms) {
    const int count = std::min(kPanel, queries_.length - first);
    const int64_t row = queries_.start + first;
    Pack<T>(sides_[0], op_.q, row, count, head);
    Pack<T>(sides_[1], op_.d_out, row, count, head);
    for (int i = 0; i < count; ++i) {
      const T *out = op_.out.at<T>(row + i, head), *d_out = op_.d_out.at<T>(row + i, head);
      Floats delta = {};
      for (int d = 0; d < op_.head_size; d += kLanes) {
        delta += Load(out + d, op_.head_size - d) * Load(d_out + d, op_.head_size - d);
      }
      states_[i] = op_.State(head, row + i, Sum(delta));
    }
    d_queries_.assign(width_ * kPanel, 0);

    const int position = first + shift_;
    const Range seen = op_.variant.window.Seen(position, count, keys_.length);
    for (int key = seen.begin / kStep * kStep; key < seen.end; key += kKeyBlock) {
      AddKeys(key, std::min(kKeyBlock, seen.end - key), position, count, terms);
    }

    for (int i = 0; i < count; ++i) {
      Write(op_.d_q.at<T>(row + i, head), &d_queries_[i], kPanel, op_.variant.scale);
      terms.FinishQuery(i, states_[i]);
    }
  }

  template <class T>
  void Pack(Side& side, const Heads& from, int64_t row, int count, int head) const {
    PackTransposed(from.at<T>(row, head), from.row_stride, count, op_.head_size, side.transposed.data());
    for (int i = 0; i < count; ++i) {
      for (int d = 0; d < op_.head_size; d += kLanes) {
        Store(&side.columns[(d / kPanel * kPanel + i) * kPanel + d % kPanel],
              Load(from.at<T>(row + i, head) + d, op_.head_size - d));
      }
    }
  }

  void AddKeys(int64_t first_key, int keys, int position, int queries, TableTerms& terms) {
    for (Side& side : sides_) {
      std::ranges::fill(side.products, 0);
      AddProduct(side.products, kPanel, keys, &side.keys[first_key * width_], width_, 1,
                 side.transposed.data(), op_.head_size);
    }
    const Scoring scoring = scoring_;  // a copy, which the stores below cannot change
    for (int j = 0; j < CeilDiv(keys, kStep) * kStep; ++j) {
      for (int i = 0; i < queries; ++i) {
        float &score = sides_[0].products[j * kPanel + i], &weight = sides_[1].products[j * kPanel + i];
        const int key = first_key + j, ahead = key - (position + i);
        const ScoreGradient gradient =
            op_.Differentiate(scoring, states_[i], key, ahead, j < keys, score, weight);
        score = gradient.d_scaled_product, weight = gradient.weight;
        if (has_tables() && j < keys) terms.AddScore(scoring, i, ahead, gradient);
      }
    }
    AddProduct(d_queries_.data(), kPanel, op_.head_size, &sides_[0].keys[first_key * width_], 1, width_,
               sides_[0].products, keys);
    for (Side& side : sides_) {
      for (int64_t column = 0; column < width_; column += kPanel) {
        AddProduct(&side.sums[first_key * width_ + column], width_, keys, side.products, kPanel, 1,
                   &side.columns[column * kPanel], queries);
      }
    }
  }

  template <class T>
  void Write(T* to, const float* from, int stride, float scale) const {
    for (int d = 0; d < op_.head_size; ++d) to[d] = T(from[d * stride] * scale);
  }

  const AttentionBackward& op_;
  Extent queries_, keys_;
  int shift_, key_head_;
  Scoring scoring_;
  int64_t width_;
  Side sides_[2];
  std::vector<float> d_queries_;  // [width, queries]
  QueryState states_[kPanel];
};

void DifferentiateHead(const AttentionBackward& op, const Span& span, int key_head) {
  HeadGradients gradients(op, span, key_head);
  DispatchFloat(op.q.buffer, [&]<class T> { gradients.Run<T>(); });
}
