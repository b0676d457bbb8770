#include <string_view>
#include <unordered_map>

#include "gpt/equal_rows.h"

namespace jax_ops {

void Run(const Cpu&, const EqualRows& op) {
  std::unordered_map<std::string_view, int32_t> seen(op.rows.count);
  for (int32_t row = 0; row < op.rows.count; ++row) {
    const std::string_view bytes(reinterpret_cast<const char*>(op.rows.tokens(row)),
                                 op.rows.length(row) * sizeof(int32_t));
    op.first_equal[row] = seen.try_emplace(bytes, row).first->second;
  }
}

}  // namespace jax_ops
