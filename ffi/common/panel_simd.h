// Matrix products in registers. One factor is packed as a panel, [depth][kPanel] floats, and the other is
// read an element at a time and broadcast.

constexpr int kPanelVectors = 2, kPanel = kPanelVectors * kLanes;

template <class T>
struct Rows {
  T* data;
  int64_t stride, count;
};

// panel[d][i] = from[i * stride + d], and 0 for i >= count. The panel has room for WholeVectors(depth) rows.
template <class T>
void PackTransposed(const T* from, int64_t stride, int64_t count, int64_t depth, float* panel) {
  for (int first = 0; first < kPanel; first += kLanes) {
    for (int64_t d = 0; d < depth; d += kLanes) {
      Floats square[kLanes];
      if (first + kLanes <= count && d + kLanes <= depth) {
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) square[i] = Load(from + (first + i) * stride + d);
      } else {
#pragma GCC unroll 1
        for (int i = 0; i < kLanes; ++i) {
          square[i] = first + i < count ? Load(from + (first + i) * stride + d, depth - d) : Floats{};
        }
      }
      Transpose(square);
      for (int i = 0; i < kLanes; ++i) Store(panel + (d + i) * kPanel + first, square[i]);
    }
  }
}

// sums[row] += the sum over d of left[row * row_stride + d * depth_stride] * panel[d].
template <int kRows>
SIMD_INLINE void MultiplyPanel(const float* left, int64_t row_stride, int64_t depth_stride,
                               const float* panel, int64_t depth, Floats (&sums)[kRows][kPanelVectors]) {
#pragma GCC unroll 2
  for (int64_t d = 0; d < depth; ++d, left += depth_stride, panel += kPanel) {
    const Floats low = Load(panel), high = Load(panel + kLanes);
#pragma GCC unroll 16
    for (int row = 0; row < kRows; ++row) {
      sums[row][0] += left[row * row_stride] * low;
      sums[row][1] += left[row * row_stride] * high;
    }
  }
}
