// The gradients of the norms in norm.h. The statistics are computed again, so nothing is saved for them.
#pragma once

#include "common/column_sums.h"
#include "norm/norm.h"

namespace jax_ops {

// The rows of NormBackward::sums. kDOffset is the gradient of a bias that was added to the first term,
// before its dropout. It is optional, and only for a layer norm without a sum_cotangent.
enum NormSum { kDWeight, kDBias, kDOffset };

struct NormBackward {
  Tensor weight, cotangent;
  Tensor d_sum;  // the gradient of each of the terms
  ColumnSums sums;
  float epsilon;
  NormKind kind = NormKind::kLayer;
  Tensor sum_cotangent;  // of Norm::sum, if that was a result
  Tensor d_dropped;      // with dropout, which needs kDOffset: the gradient of the first term

  bool has_offset() const { return sums.total.dim(0) > kDOffset; }
};

struct AddNormBackward {
  Tensor input, residual;
  NormBackward norm;
  InputDropout dropout;
};

// Its d_sum is float32, because LookupBackward goes on to add up many rows of it.
struct EmbeddingBackward {
  Tensor tables[3], ids[3];
  NormBackward norm;
};

void Run(const Cpu& cpu, const AddNormBackward& op);
void Run(const Cuda& cuda, const AddNormBackward& op);
void Run(const Cpu& cpu, const EmbeddingBackward& op);
void Run(const Cuda& cuda, const EmbeddingBackward& op);

}  // namespace jax_ops
