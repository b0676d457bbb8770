// What a decoder may attend to: masks, their ALiBi biases, and counts of padding.
#include "common/fill_spans.h"
#include "common/handler.h"
#include "common/loops.h"

namespace jax_ops {

JAX_OPS_HANDLER(build_decoder_attention_mask) {
  const auto [length_buffer, prompt_buffer, one] = call.operands<3>();
  const int32_t *lengths = length_buffer.as<int32_t>(), *prompts = prompt_buffer.as<int32_t>();
  const Tensor mask = call.result();
  const Divider by_height(mask.dim(1));
  FillSpans(device, mask, Filler::From(one), [=] HOST_DEVICE(int64_t i) -> ColumnSpan {
    const auto [b, row] = by_height(i);
    return {0, row < lengths[b] ? row + 1 + (prompts ? prompts[b] : 0) : 0};
  });
}

JAX_OPS_HANDLER(update_padding_count) {
  const auto operands = call.operands<5>();
  const int32_t *lengths = operands[1].as<int32_t>(), *max_length = operands[2].as<int32_t>();
  const int32_t *prompts = operands[3].as<int32_t>(), *max_prompt = operands[4].as<int32_t>();
  int32_t* counts = call.result().as<int32_t>();
  ForEach(device, call.result().size(), [=] HOST_DEVICE(int64_t i) {
    counts[i] += int64_t{*max_length} - lengths[i] + (prompts ? int64_t{*max_prompt} - prompts[i] : 0);
  });
}

JAX_OPS_HANDLER(mask_padding_tokens) {
  const auto operands = call.operands<5>();
  const int32_t *lengths = operands[1].as<int32_t>(), *max_length = operands[2].as<int32_t>();
  const int32_t *initial_step = operands[3].as<int32_t>(), *prompts = operands[4].as<int32_t>();
  bool* masked = call.result().as<bool>();
  // Only the device knows how much padding a row has, so a fixed number of threads stride over it.
  const int64_t memory = call.result().dim(-1);
  const int64_t threads_per_row = std::is_same_v<Device, Cpu> ? 1 : 256;
  ForEach(device, operands[1].size() * threads_per_row, [=] HOST_DEVICE(int64_t i) {
    const int64_t row = i / threads_per_row, limit = *max_length;
    const int64_t used =
        Clamp<int64_t>(lengths[row], 0, limit) + Clamp<int64_t>(prompts ? prompts[row] : 0, 0, limit);
    const int64_t count = Clamp(limit - used, 0, memory),
                  first = ((*initial_step + used) % memory + memory) % memory;
    for (int64_t slot = first + i % threads_per_row; slot < first + count; slot += threads_per_row) {
      masked[row * memory + (slot < memory ? slot : slot - memory)] = true;
    }
  });
}

template <class T>
struct AlibiStep {
  T* biases;
  const bool* stopped;
  const int32_t *lengths, *positions;
  Weights<T> slopes;
  int32_t* new_lengths;
  int64_t batch, heads, width;

  // Each sequence has an item for each head, and one more for its length.
  HOST_DEVICE void operator()(int64_t i) const {
    const int64_t b = i / (heads + 1), h = i % (heads + 1), slot = lengths[b];
    if (h == heads) {
      new_lengths[b] = b < batch && stopped[b] ? 0 : slot;
    } else if (b < batch && 0 <= slot && slot < width) {
      biases[(b * heads + h) * width + slot] = T(static_cast<float>(positions[b]) * slopes[h]);
    }
  }
};

JAX_OPS_HANDLER(set_alibi_mask_value) {
  const auto operands = call.operands<5>();
  const Tensor biases = call.results<2>()[0], lengths = call.results<2>()[1];
  DispatchFloat(biases, [&]<class T> {
    const AlibiStep<T> step{biases.as<T>(),
                            operands[1].as<bool>(),
                            operands[2].as<int32_t>(),
                            operands[4].as<int32_t>(),
                            Weights<T>(operands[3]),
                            lengths.as<int32_t>(),
                            biases.dim(0),
                            biases.dim(1),
                            biases.dim(3)};
    ForEach(device, lengths.size() * (step.heads + 1), step);
  });
}

}  // namespace jax_ops
