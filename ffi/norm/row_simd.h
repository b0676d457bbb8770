// The norm of one row.

class RowNorm {
 public:
  explicit RowNorm(const Norm& norm)
      : width_(norm.out.dim(-1)),
        epsilon_(norm.epsilon),
        centred_(norm.kind == NormKind::kLayer),
        weight_(Widened(norm.weight)),
        bias_(norm.bias ? Widened(norm.bias) : Scratch(width_)) {
    if (!norm.bias) std::fill_n(+bias_, WholeVectors(width_), 0.f);
  }

  // `values` may be `out`.
  template <class T>
  void operator()(const float* values, T* out) const {
    // The second centring removes the rounding of the first mean, which matters when the offset dwarfs the
    // spread.
    const float mean = centred_ ? Mean(values, [](Floats x) { return x; }) : 0;
    const float rest = centred_ ? Mean(values, [mean](Floats x) { return x - mean; }) : 0;
    const float variance = Mean(values, [=](Floats x) { return (x - mean - rest) * (x - mean - rest); });
    const float scale = 1 / std::sqrt(variance + epsilon_);
    for (int64_t i = 0; i < width_; i += kLanes) {
      Store(out + i,
            (Load(values + i, width_ - i) - mean - rest) * scale * Load(weight_ + i) + Load(bias_ + i),
            width_ - i);
    }
  }

 private:
  template <class Term>
  SIMD_INLINE float Mean(const float* values, Term term) const {
    Floats even = {}, odd = {};
    int64_t i = 0;
    for (; i + 2 * kLanes <= width_; i += 2 * kLanes)
      even += term(Load(values + i)), odd += term(Load(values + i + kLanes));
    for (; i < width_; i += kLanes)
      even += LaneNumbers() < static_cast<int>(width_ - i) ? term(Load(values + i, width_ - i)) : 0;
    return Sum(even + odd) / width_;
  }

  int64_t width_;
  float epsilon_;
  bool centred_;
  Scratch weight_, bias_;
};
