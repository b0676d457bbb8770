// One thread's share of a matrix product. A few panels of the right factor are packed and stay in the L2
// cache, while kRows rows of the left one at a time stay in L1. Sums never leave their registers until they
// are whole.

class BlockProduct {
  static constexpr int kMaxPanels = 16, kPackedFloats = 48 << 10;

 public:
  static constexpr int kRows = kLanes == 16 ? 8 : 6;

  // The most columns that a block may have in each of `parts` that lie side by side.
  static int64_t Width(int64_t depth, int parts) {
    const int64_t panels =
        Clamp<int64_t>(kPackedFloats / kPanel / std::max<int64_t>(depth, 1), 3, kMaxPanels);
    return CeilDiv(panels, parts) * kPanel;
  }

  BlockProduct(int64_t depth, int64_t columns)
      : depth_(depth),
        columns_(columns),
        stride_(WholeVectors(depth)),
        panels_((columns + kPanel) * stride_),
        strip_(kRows * stride_) {}

  // Takes the right factor as [columns, depth].
  template <class T>
  void PackRows(const T* right) {
    PackRows(right, 0, columns_);
  }

  // Takes a part of it as [count, depth], for the columns from `start` on. That is a multiple of kPanel.
  template <class T>
  void PackRows(const T* right, int64_t start, int64_t count) {
    for (int64_t first = 0; first < count; first += kPanel) {
      PackTransposed(right + first * depth_, depth_, count - first, depth_,
                     panels_ + (start + first) * stride_);
    }
  }

  // Takes the right factor as [depth, columns].
  template <class T>
  void PackColumns(const T* right, int64_t row_stride) {
    for (int64_t d = 0; d < depth_; ++d, right += row_stride) {
      for (int64_t first = 0; first < columns_; first += kPanel) {
        for (int at = 0; at < kPanel; at += kLanes) {
          Store(panels_ + first * stride_ + d * kPanel + at, Load(right + first + at, columns_ - first - at));
        }
      }
    }
  }

  // Multiplies left[rows, depth] by it, and hands over the result a row at a time: finish(row, sums).
  template <class T, class Finish>
  void Multiply(const T* left, int64_t rows, Finish finish) {
    alignas(64) float sums[kRows][kMaxPanels * kPanel];
    for (int64_t first = 0; first < rows; first += kRows, left += kRows * depth_) {
      const int count = std::min<int64_t>(kRows, rows - first);
      if (std::is_same_v<T, float> && count == kRows) {
        MultiplyStrip(reinterpret_cast<const float*>(left), depth_, sums);
      } else {
        for (int row = 0; row < count; ++row) Widen(left + row * depth_, depth_, strip_ + row * stride_);
        std::fill(strip_ + count * stride_, strip_ + kRows * stride_, 0.f);
        MultiplyStrip(strip_, stride_, sums);
      }
      for (int row = 0; row < count; ++row) finish(first + row, sums[row]);
    }
  }

 private:
  [[gnu::noinline]] void MultiplyStrip(const float* strip, int64_t row_stride,
                                       float (&out)[kRows][kMaxPanels * kPanel]) const {
    for (int64_t column = 0; column < columns_; column += kPanel) {
      Floats sums[kRows][kPanelVectors] = {};
      MultiplyPanel(strip, row_stride, 1, panels_ + column * stride_, depth_, sums);
#pragma GCC unroll 16
      for (int row = 0; row < kRows; ++row) {
        Store(out[row] + column, sums[row][0]);
        Store(out[row] + column + kLanes, sums[row][1]);
      }
    }
  }

  int64_t depth_, columns_, stride_;
  Scratch panels_, strip_;
};

// Cuts a product into blocks of about equal size: at least `wanted` of them, if it is large enough.
class BlockGrid {
  static constexpr int kMinRows = 128, kMaxRows = 1024;  // packing a block costs as much as about ten rows

 public:
  struct Block {
    int64_t row, rows, column, columns;
  };

  BlockGrid(int64_t rows, int64_t columns, int64_t depth, int64_t wanted = 1, int parts = 1)
      : rows_(rows), columns_(columns) {
    if (rows == 0 || columns == 0) return;
    const int64_t fewest_across = CeilDiv(columns, BlockProduct::Width(depth, parts));
    down_ = std::max(CeilDiv(rows, kMaxRows), std::min(CeilDiv(wanted, fewest_across), rows / kMinRows));
    across_ = Clamp(CeilDiv(wanted, down_), fewest_across, CeilDiv(columns, kPanel));
  }

  int64_t size() const { return down_ * across_; }

  Block operator[](int64_t index) const {
    const auto [row, rows] = Share(rows_, BlockProduct::kRows, index / across_, down_);
    const auto [column, columns] = Share(columns_, kPanel, index % across_, across_);
    return {row, rows, column, columns};
  }

 private:
  // The start and size of part `part` of `parts`, cut at multiples of `unit`.
  static std::pair<int64_t, int64_t> Share(int64_t total, int unit, int64_t part, int64_t parts) {
    const int64_t units = CeilDiv(total, unit), start = units * part / parts * unit;
    return {start, std::min(total, units * (part + 1) / parts * unit) - start};
  }

  int64_t rows_, columns_, down_ = 0, across_ = 0;
};
