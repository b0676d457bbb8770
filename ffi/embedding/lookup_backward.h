// The gradient of an embedding table.
#pragma once

#include "common/devices.h"
#include "common/tensor.h"

namespace jax_ops {

// d_table[id] is the sum of the rows that have that id. Ids outside the table add nothing.
struct LookupBackward {
  Tensor rows, ids, d_table, workspace;
};

void Run(const Cpu& cpu, const LookupBackward& op);
void Run(const Cuda& cuda, const LookupBackward& op);

}  // namespace jax_ops
