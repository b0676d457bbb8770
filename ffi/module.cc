// The Python module: hands every registered handler to JAX.
#include <nanobind/nanobind.h>

#include "common/registry.h"

namespace nb = nanobind;

NB_MODULE(_extension, m) {
  m.def("handlers", [] {
    nb::list handlers;
    for (const auto& [name, platform, entry] : jax_ops::Registry()) {
      handlers.append(nb::make_tuple(name, platform, nb::capsule(reinterpret_cast<void*>(entry))));
    }
    return handlers;
  });
  m.def("poison_results", &jax_ops::PoisonResults);
  m.def("limit_capability", &jax_ops::LimitCapability);
}
