#include <algorithm>
#include <atomic>
#include <cstring>
#include <exception>
#include <memory>
#include <mutex>

#include "common/devices.h"
#include "common/tensor.h"

namespace jax_ops {

void Cpu::Fill(void* data, int byte, int64_t bytes) const {
  if (bytes > 0) std::memset(data, byte, bytes);
}

// The caller works too, and waits only for pieces that another thread has already begun. Waiting for
// scheduled tasks instead would hang when concurrent calls occupy the whole pool.
void Cpu::ParallelFor(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) const {
  if (count <= 0) return;
  if (count <= grain) return body(0, count);

  struct Progress {
    std::atomic<int64_t> begun = 0, done = 0;
    std::once_flag failed;
    std::exception_ptr error;
  };
  const int64_t pieces = CeilDiv(count, grain);
  const auto progress = std::make_shared<Progress>();
  const auto work = [=, &body] {
    for (int64_t piece; (piece = progress->begun++) < pieces;) {
      try {
        body(piece * grain, std::min(count, (piece + 1) * grain));
      } catch (...) {
        std::call_once(progress->failed, [&] { progress->error = std::current_exception(); });
      }
      if (++progress->done == pieces) progress->done.notify_one();
    }
  };
  for (int64_t helper = 1; helper < std::min<int64_t>(threads_, pieces); ++helper) schedule_(work);
  work();
  for (int64_t done; (done = progress->done) < pieces;) progress->done.wait(done);
  if (progress->error) std::rethrow_exception(progress->error);
}

}  // namespace jax_ops
