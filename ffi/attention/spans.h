// A layout's spans as a list, for the CPU kernels.
#pragma once

#include <vector>

#include "attention/layout.h"

namespace jax_ops {

inline std::vector<Span> ListSpans(Layout layout) {
  std::vector<int> run_starts;
  if (layout.has_segments()) {
    for (int row = 0; row < layout.query_rows(); ++row) {
      if (layout.StartsRun(row)) run_starts.push_back(row);
    }
    layout.SetRuns(run_starts.data(), run_starts.size());
  }
  std::vector<Span> spans(layout.size());
  for (int i = 0; i < layout.size(); ++i) spans[i] = layout[i];
  return spans;
}

}  // namespace jax_ops
