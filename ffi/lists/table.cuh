// One launch for many members. Their descriptions travel as the kernel's parameter, so that nothing is
// allocated or copied to the device and a CUDA graph can record the launch.
#pragma once

#include "common/launch.cuh"
#include "lists/members.h"

namespace jax_ops {

inline constexpr int kMembersInLaunch = 256;

template <class Member>
struct Table {
  int ends[kMembersInLaunch];  // running sums of the members' blocks
  Member members[kMembersInLaunch];

  struct Work {
    const Member& member;
    int block;  // counted from the member's first
  };

  __device__ Work Find() const {
    int i = 0;
#pragma unroll
    for (int step = kMembersInLaunch / 2; step > 0; step /= 2) {
      if (ends[i + step - 1] <= static_cast<int>(blockIdx.x)) i += step;
    }
    return {members[i], static_cast<int>(blockIdx.x) - (i ? ends[i - 1] : 0)};
  }
};

// Gives each member blocks_of(member) blocks, shaped like `block`.
template <class Member, class... Params, class Blocks>
void LaunchList(const Cuda& cuda, void (*kernel)(Table<Member>, Params...),
                const std::vector<Member>& members, Blocks blocks_of, Grid block,
                const std::type_identity_t<Params>&... args) {
  for (size_t first = 0; first < members.size(); first += kMembersInLaunch) {
    Table<Member> table{};
    block.blocks = 0;
    for (int i = 0; i < kMembersInLaunch; ++i) {
      if (first + i < members.size()) block.blocks += blocks_of(table.members[i] = members[first + i]);
      table.ends[i] = block.blocks;
    }
    Launch(cuda, kernel, block, table, args...);
  }
}

// Blocks start in order, so with the longest ones first the launch does not end on a straggler.
template <class Member>
std::vector<Member> LongestFirst(std::vector<Member> members, int Member::* length) {
  std::sort(members.begin(), members.end(),
            [=](const Member& a, const Member& b) { return a.*length > b.*length; });
  return members;
}

template <class... Pointers>
HOST_DEVICE uint64_t AddressBits(const Pointers*... pointers) {
  return (reinterpret_cast<uint64_t>(pointers) | ...);
}

}  // namespace jax_ops
