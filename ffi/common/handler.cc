// The only file that knows XLA's FFI types.
#include "common/handler.h"

#include <atomic>
#include <cstring>
#include <limits>
#include <memory>
#include <unordered_map>

#include "common/probe.h"
#include "common/replay.h"
#include "xla/ffi/api/ffi.h"

namespace jax_ops {

// In cuda.cu.
void Copy(const Cuda& cuda, void* to, const void* from, int64_t bytes);
void HaltIfRecording(CUstream_st* stream, const std::string& cause);

namespace {

namespace ffi = xla::ffi;

std::atomic<bool> poison_results = false;
std::atomic<bool> spoil_launches = false;
std::atomic<int> capability_limit = std::numeric_limits<int>::max();

Type TypeOf(ffi::DataType type) {
  switch (type) {
    case ffi::F32:
      return Type::kFloat32;
    case ffi::F16:
      return Type::kFloat16;
    case ffi::BF16:
      return Type::kBFloat16;
    case ffi::F8E4M3FN:
      return Type::kFloat8;
    case ffi::F64:
    case ffi::C64:
    case ffi::C128:
    case ffi::F8E5M2:
      return Type::kOtherFloat;
    case ffi::S32:
      return Type::kInt32;
    case ffi::PRED:
      return Type::kBool;
    default:
      return Type::kOther;
  }
}

Tensor View(const ffi::AnyBuffer& buffer) {
  const auto shape = buffer.dimensions();
  return {buffer.untyped_data(),
          TypeOf(buffer.element_type()),
          static_cast<int>(ffi::ByteWidth(buffer.element_type())),
          {shape.begin(), shape.size()}};
}

template <class T>
T Attribute(const void* attributes, std::string_view name) {
  const auto value = static_cast<const ffi::Dictionary*>(attributes)->get<T>(name);
  if (!value.has_value()) throw std::invalid_argument(std::string(name) + ": " + value.error().message());
  return *value;
}

Call Decode(ffi::RemainingArgs operands, ffi::RemainingRets results, const ffi::Dictionary& attributes) {
  Call call{.attributes = &attributes};
  size_t next = 0;
  for (const char given : call.text("given")) {
    call.operand_list.push_back(given == '1' ? View(operands.get<ffi::AnyBuffer>(next++).value()) : Tensor{});
  }
  for (size_t i = 0; i < results.size(); ++i) {
    call.result_list.push_back(View(*results.get<ffi::AnyBuffer>(i).value()));
  }
  if (call.flag("has_workspace")) {
    call.workspace = call.result_list.back();
    call.result_list.pop_back();
  }
  return call;
}

template <class Device>
void Poison(const Device& device, const Call& call) {
  for (const Tensor& result : call.result_list) {
    const auto aliases = [&](const Tensor& operand) { return operand.data == result.data; };
    if (std::ranges::none_of(call.operand_list, aliases)) device.Fill(result.data, 0xff, result.bytes());
  }
  if (call.workspace) device.Fill(call.workspace.data, 0xff, call.workspace.bytes());
}

void Copy(const Cpu&, void* to, const void* from, int64_t bytes) { std::memcpy(to, from, bytes); }

// On a GPU, XLA may fuse a slice into a custom call, and then hands it separate buffers although it asked for
// an alias. An in-place handler would lose all that it does not write.
template <class Device>
void RestoreAliases(const Device& device, const Call& call, ffi::RemainingArgs operands) {
  const auto sources = Attribute<ffi::Span<const int32_t>>(call.attributes, "aliased_operands");
  for (size_t i = 0; i < call.result_list.size(); ++i) {
    const Tensor& result = call.result_list[i];
    if (sources[i] < 0 || result.bytes() == 0) continue;
    const void* source = operands.get<ffi::AnyBuffer>(sources[i]).value().untyped_data();
    if (source != result.data) Copy(device, result.data, source, result.bytes());
  }
}

// Filled while the module loads, and only read afterwards.
template <class Device>
std::unordered_map<std::string_view, Body<Device>>& Bodies() {
  static std::unordered_map<std::string_view, Body<Device>> bodies;
  return bodies;
}

template <class Context, class Device, class MakeDevice>
Bound BindWith(const char* name, Body<Device> body, MakeDevice make_device) {
  Bodies<Device>()[name] = body;
  const auto run = [=](auto context, ffi::RemainingArgs operands, ffi::RemainingRets results,
                       ffi::Dictionary attributes) -> ffi::Error {
    try {
      const Device device = make_device(context);
      const Call call = Decode(operands, results, attributes);
      if (poison_results) Poison(device, call);
      RestoreAliases(device, call, operands);
      body(device, call);
      return ffi::Error::Success();
    } catch (const std::exception& error) {
      const std::string message = std::string(name) + ": " + error.what();
      if constexpr (std::is_same_v<Device, Cuda>) {
        // A call that is refused for its shapes is refused every time, so no graph of it ever runs.
        if (!dynamic_cast<const std::invalid_argument*>(&error)) HaltIfRecording(context, message);
      }
      return ffi::Error::Internal(message);
    }
  };
  // Handlers only launch kernels, never allocate or wait, so XLA may record them into CUDA graphs.
  const std::shared_ptr<ffi::Ffi> handler =
      ffi::Ffi::Bind().Ctx<Context>().RemainingArgs().RemainingRets().Attrs().To(
          run, {ffi::Traits::kCmdBufferCompatible});
  return [handler](XLA_FFI_CallFrame* frame) { return handler->Call(frame); };
}

}  // namespace

std::vector<Handler>& Registry() {
  static std::vector<Handler> handlers;
  return handlers;
}

void PoisonResults(bool enabled) { poison_results = enabled; }
void LimitCapability(int capability) { capability_limit = capability; }
void SpoilLaunches(bool enabled) { spoil_launches = enabled; }

int64_t Call::integer(std::string_view name) const { return Attribute<int64_t>(attributes, name); }
double Call::precise(std::string_view name) const { return Attribute<double>(attributes, name); }
bool Call::flag(std::string_view name) const { return Attribute<bool>(attributes, name); }
std::string_view Call::text(std::string_view name) const {
  return Attribute<std::string_view>(attributes, name);
}

std::span<const int64_t> Integers(const Call& call, std::string_view name) {
  const auto values = Attribute<ffi::Span<const int64_t>>(call.attributes, name);
  return {values.begin(), values.size()};
}

std::shared_ptr<const void> NestedAttributes(const Call& call, std::string_view name) {
  return std::make_shared<ffi::Dictionary>(Attribute<ffi::Dictionary>(call.attributes, name));
}

template <class Device>
Body<Device> BodyNamed(std::string_view name) {
  const auto found = Bodies<Device>().find(name);
  Require(found != Bodies<Device>().end(), "this build lacks one of the handlers");
  return found->second;
}
template Body<Cpu> BodyNamed<Cpu>(std::string_view);
template Body<Cuda> BodyNamed<Cuda>(std::string_view);

Bound Bind(const char* name, Body<Cpu> body) {
  return BindWith<ffi::ThreadPool>(name, body, [](ffi::ThreadPool& pool) {
    return Cpu([&pool](std::function<void()> task) { pool.Schedule(std::move(task)); },
               std::max<int>(1, pool.num_threads()));
  });
}

#if JAX_OPS_CUDA
Bound Bind(const char* name, Body<Cuda> body) {
  return BindWith<ffi::PlatformStream<CUstream_st*>>(name, body, [](CUstream_st* stream) {
    Cuda cuda = Cuda::On(stream);
    cuda.capability = std::min<int>(cuda.capability, capability_limit);
    cuda.spoils_launches = spoil_launches;
    return cuda;
  });
}
#else
CudaProbe ProbeCuda(int) { throw std::logic_error("this build has no CUDA kernels"); }
#endif

}  // namespace jax_ops
