// A decoder's input: token or prompt embeddings plus positions, and the ids with time as their first axis.
#include "common/handler.h"
#include "common/loops.h"
#include "common/scan.h"
#include "common/sum_rows.h"

namespace jax_ops {

struct Positions {
  const int32_t* start_step;
  int64_t rows;  // negative without a table

  Positions(const Tensor& table, const Tensor& start)
      : start_step(start.as<int32_t>()), rows(table ? table.dim(0) : -1) {}
  HOST_DEVICE int64_t operator()(int64_t column) const {
    return rows < 0 ? kNoRow : CheckedRow(column + *start_step - 1, rows);
  }
};

JAX_OPS_HANDLER(gpt_embedding) {
  const auto [table, pos_table, id_buffer, start_step, prompt, prompt_rows_buffer, first_id_buffer] =
      call.operands<7>();
  const auto [hidden, out_buffer] = call.results<2>();
  const int32_t *ids = id_buffer.as<int32_t>(), *prompt_rows = prompt_rows_buffer.as<int32_t>();
  const int32_t* first_prompt_id = first_id_buffer.as<int32_t>();
  int32_t* output_ids = out_buffer.as<int32_t>();
  const int64_t batch = hidden.dim(0), length = hidden.dim(1), columns = id_buffer.dim(1);
  const int64_t vocabulary = table.dim(0), slots = prompt ? prompt.dim(1) : 0;
  const Positions position(pos_table, start_step);
  const Divider by_length(length);

  const auto is_token = [=] HOST_DEVICE(int64_t b, int64_t s) -> int64_t {
    return !first_prompt_id || ids[b * columns + s] < *first_prompt_id;
  };
  SumRows(device, hidden, 2, {table, pos_table, prompt}, [=] HOST_DEVICE(int64_t row) -> Picks {
    const auto [b, s] = by_length(row);
    const int64_t id = ids[b * columns + s];
    if (is_token(b, s)) return {CheckedRow(id, vocabulary), position(s)};
    const int64_t slot = id - *first_prompt_id;
    return {kNoRow, position(s), slot < (prompt_rows ? prompt_rows[b] : slots) ? b * slots + slot : kBadRow};
  });
  Scan(device, batch, length, is_token, [=] HOST_DEVICE(int64_t b, int64_t s, int64_t place, int64_t tokens) {
    const int64_t id = CheckedRow(ids[b * columns + s], vocabulary);
    if (is_token(b, s)) output_ids[place * batch + b] = id == kBadRow ? 0 : id;
    if (s >= tokens) output_ids[s * batch + b] = 0;
  });
}

// Beams whose prompt comes first, then their tokens, then padding.
struct PromptedBeams {
  const int32_t *ids, *lengths, *prompt_lengths;
  int64_t columns, slots, vocabulary;
  Divider by_beams;

  HOST_DEVICE int64_t sequence(int64_t beam) const { return by_beams(beam).quotient; }
  HOST_DEVICE int64_t start(int64_t beam) const {
    return Clamp<int64_t>(prompt_lengths[sequence(beam)], 0, slots);
  }
  HOST_DEVICE int64_t end(int64_t beam) const {
    return start(beam) + Clamp<int64_t>(lengths[beam], 0, columns);
  }
  HOST_DEVICE int64_t token(int64_t beam, int64_t t) const {
    return start(beam) <= t && t < end(beam) ? CheckedRow(ids[beam * columns + t - start(beam)], vocabulary)
                                             : kNoRow;
  }
};

JAX_OPS_HANDLER(gpt_soft_prompt_embedding) {
  const auto [table, pos_table, ids, lengths, prompt, prompt_lengths, start_step] = call.operands<7>();
  const auto [hidden, id_buffer, length_buffer] = call.results<3>();
  int32_t *output_ids = id_buffer.as<int32_t>(), *output_lengths = length_buffer.as<int32_t>();
  const PromptedBeams beams{ids.as<int32_t>(),  lengths.as<int32_t>(), prompt_lengths.as<int32_t>(),
                            ids.dim(2),         prompt.dim(1),         table.dim(0),
                            Divider(ids.dim(1))};
  const int64_t count = lengths.size(), width = hidden.dim(2);
  const Positions position(pos_table, start_step);
  const Divider by_width(width), by_count(count);

  SumRows(device, hidden, 3, {table, pos_table, prompt}, [=] HOST_DEVICE(int64_t row) -> Picks {
    const auto [beam, t] = by_width(row);
    if (t >= beams.end(beam)) return {};
    return {beams.token(beam, t), position(t),
            t < beams.start(beam) ? beams.sequence(beam) * beams.slots + t : kNoRow};
  });
  // One step past the ids writes the lengths, which saves a launch.
  ForEach(device, (width + 1) * count, [=] HOST_DEVICE(int64_t i) {
    const auto [t, beam] = by_count(i);
    if (t == width) {
      output_lengths[beam] = beams.end(beam);
    } else {
      const int64_t id = beams.token(beam, t);
      output_ids[i] = id < 0 ? 0 : id;
    }
  });
}

}  // namespace jax_ops
