#include "gemm/launch_sm90.cuh"
#include "gemm/linear_backward.h"
#include "gemm/step_linear.h"

namespace jax_ops {
namespace {

// Splitting the depth fills the GPU where the GEMM has too few tiles. Past 64 rows, that repays its extra
// traffic only for weights of a middling size.
bool StreamingIsFaster(const Linear& op) {
  if (op.has_norm() || op.pre_activation || forced_tile >= 0) return false;
  const int64_t rows = op.out.size(0, -1), weights = op.weight.size();
  return rows <= 64 || (rows <= 256 && weights > 1 << 21 && weights <= (rows <= 128 ? 1 << 27 : 1 << 25));
}

}  // namespace

void Run(const Cuda& cuda, const Linear& op) {
  RequireSupport(cuda, op);
  Require(!(op.pre_activation || op.gated) || op.activation != Activation::kNone, "there is no activation");
  Require(op.residual || !op.has_norm(), "a norm needs a residual");
  if (op.input.type == Type::kFloat8) return LaunchInFloat8(cuda, op);
  Require(!op.scale, "only float8 products are scaled");
  if (StreamingIsFaster(op)) {
    return Stream(cuda, {.input = op.input,
                         .weight = op.weight,
                         .bias = op.bias,
                         .residual = op.residual,
                         .out = op.out,
                         .activation = op.activation,
                         .gated = op.gated});
  }
  DispatchHalf(op.input, [&]<class T> { LaunchLinear<T, T>(cuda, op); });
}

void Run(const Cuda& cuda, const LinearBackward& op) {
  const Linear product{.input = op.cotangent,
                       .weight = op.weight,
                       .out = op.out,
                       .activation = op.gelu_input ? Activation::kGelu : Activation::kNone,
                       .residual = op.gelu_input ? op.gelu_input : op.addend};
  RequireSupport(cuda, product);
  const int64_t slabs = CeilDiv(op.out.size(0, -1), kSlabRows);
  Require(!op.gelu_input || op.d_bias.Strips(slabs) == slabs, "the workspace is too small");
  DispatchHalf(op.out, [&]<class T> {
    Tiling<Large<Product::kBackward>, T, T>(cuda, product).Launch(op.d_bias.strips());
  });
  if (op.gelu_input) op.d_bias.Finish(cuda, slabs);
}

}  // namespace jax_ops
