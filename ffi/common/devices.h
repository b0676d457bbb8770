// Where a handler runs. Each kernel is an overload, Run(const Cpu&, Args) or Run(const Cuda&, Args).
#pragma once

#include <cstdint>
#include <functional>

struct CUstream_st;

namespace jax_ops {

class Cpu {
 public:
  using Schedule = std::function<void(std::function<void()>)>;
  Cpu(Schedule schedule, int threads) : schedule_(std::move(schedule)), threads_(threads) {}

  int threads() const { return threads_; }
  void Fill(void* data, int byte, int64_t bytes) const;

  // Calls body(begin, end) over [0, count) in pieces of `grain`, on XLA's threads, and returns when all are
  // done.
  void ParallelFor(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) const;

  // A grain that is worth waking a thread for, given the elements that one item touches.
  static int64_t Grain(int64_t item_elements) { return 1 + (1 << 15) / (item_elements + 1); }

 private:
  Schedule schedule_;
  int threads_;
};

struct Cuda {
  CUstream_st* stream;
  int ordinal;
  int multiprocessors;
  int capability;  // 80 for sm_80, 90 for Hopper

  // Lets each launch start while the one before it still runs, if its kernel was compiled to wait for that
  // one. Only for kernels that call AwaitPredecessor.
  bool chained = false;

  bool spoils_launches = false;  // see SpoilLaunches

  static Cuda On(CUstream_st* stream);
  void Fill(void* data, int byte, int64_t bytes) const;
};

}  // namespace jax_ops
