// The gradients of the layer norms in norm.h. The statistics are computed again, so nothing is saved for
// them.
#pragma once

#include "bert/norm.h"
#include "common/column_sums.h"

namespace jax_ops {

// The rows of NormBackward::sums. kDOffset is the gradient of a bias that was added before the norm.
enum NormSum { kDWeight, kDBias, kDOffset, kNormSums };

struct NormBackward {
  Tensor weight, cotangent;
  Tensor d_sum;  // the gradient of each of the terms
  ColumnSums sums;
  float epsilon;
};

struct AddNormBackward {
  Tensor input, residual;
  NormBackward norm;
};

// Its d_sum is float32, because LookupBackward goes on to add up many rows of it.
struct EmbeddingBackward {
  Tensor tables[3], ids[3];
  NormBackward norm;
};

// d_table[id] is the sum of the rows that have that id. Ids outside the table add nothing.
struct LookupBackward {
  Tensor rows, ids, d_table, workspace;
};

void Run(const Cpu& cpu, const AddNormBackward& op);
void Run(const Cuda& cuda, const AddNormBackward& op);
void Run(const Cpu& cpu, const EmbeddingBackward& op);
void Run(const Cuda& cuda, const EmbeddingBackward& op);
void Run(const Cpu& cpu, const LookupBackward& op);
void Run(const Cuda& cuda, const LookupBackward& op);

}  // namespace jax_ops
