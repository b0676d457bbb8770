// How an op is bound to XLA. One body serves both platforms:
//
//   JAX_OPS_HANDLER(bert_add_norm) {
//     const auto [input, residual, weight, bias] = call.operands<4>();
//     Run(device, AddNorm{input, residual, weight, bias, call.result(), call.real("epsilon")});
//   }
#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "common/devices.h"
#include "common/registry.h"
#include "common/tensor.h"

namespace jax_ops {

// The buffers and attributes of one call. Operands follow the op's signature, with lists flattened, and
// with an empty Tensor in place of each None.
struct Call {
  std::vector<Tensor> operand_list, result_list;
  Tensor workspace;
  const void* attributes;

  template <int kCount>
  std::array<Tensor, kCount> operands() const {
    return Exactly<kCount>(operand_list);
  }
  template <int kCount>
  std::array<Tensor, kCount> results() const {
    return Exactly<kCount>(result_list);
  }
  Tensor result() const { return results<1>()[0]; }

  int64_t integer(std::string_view name) const;
  float real(std::string_view name) const { return static_cast<float>(precise(name)); }
  double precise(std::string_view name) const;
  bool flag(std::string_view name) const;
  std::string_view text(std::string_view name) const;

 private:
  template <int kCount>
  static std::array<Tensor, kCount> Exactly(const std::vector<Tensor>& list) {
    Require(list.size() == kCount, "the call has the wrong number of buffers");
    std::array<Tensor, kCount> tensors;
    std::copy(list.begin(), list.end(), tensors.begin());
    return tensors;
  }
};

template <class Device>
using Body = void (*)(const Device&, const Call&);
using Bound = std::function<XLA_FFI_Error*(XLA_FFI_CallFrame*)>;

Bound Bind(const char* name, Body<Cpu> body);
Bound Bind(const char* name, Body<Cuda> body);

// XLA takes a plain function pointer, so each body gets an entry point of its own.
template <class Device, Body<Device> kBody>
bool Register(const char* name) {
  static const Bound bound = Bind(name, kBody);
  Registry().push_back({name, std::is_same_v<Device, Cpu> ? "cpu" : "CUDA",
                        [](XLA_FFI_CallFrame* frame) { return bound(frame); }});
  return true;
}

}  // namespace jax_ops

#if JAX_OPS_CUDA
#define JAX_OPS_REGISTER_CUDA(name) Register<Cuda, name<Cuda>>(#name)
#else
#define JAX_OPS_REGISTER_CUDA(name) true
#endif

#define JAX_OPS_HANDLER(name)                                                                                \
  template <class Device>                                                                                    \
  void name(const Device& device, const Call& call);                                                         \
  [[maybe_unused]] const bool name##_added = Register<Cpu, name<Cpu>>(#name) && JAX_OPS_REGISTER_CUDA(name); \
  template <class Device>                                                                                    \
  void name(const Device& device, const Call& call)
