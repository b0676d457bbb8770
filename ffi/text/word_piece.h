// WordPiece ids without offsets, fast enough to feed a GPU. It knows nothing of Unicode: the caller tells it
// how the real tokenizer spells each character.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <shared_mutex>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace jax_ops {

// What each code point becomes under normalisation, in UTF-8, with a space wherever a word ends.
using Spellings = std::unordered_map<uint32_t, std::string>;
using Ids = std::vector<int32_t>;

class WordPiece {
 public:
  WordPiece(const std::unordered_map<std::string, int32_t>& vocabulary,
            const std::string& continuation_prefix, int32_t unknown_id, size_t longest_word,
            std::vector<std::string> added_tokens);

  // Adds to the spellings that are known. Other threads may be encoding meanwhile.
  void Learn(const Spellings& spellings);

  // The first `limit` ids of each UTF-8 text, or nothing where an added token or a character without a
  // spelling comes first.
  std::vector<std::optional<Ids>> Encode(const std::vector<std::string_view>& texts, size_t limit) const;

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  using Pieces = std::unordered_map<std::string, int32_t, Hash, std::equal_to<>>;

  const std::string* FindSpelling(uint32_t code) const;
  std::optional<Ids> EncodeText(std::string_view text, size_t limit) const;
  void AppendWord(std::string_view word, Ids& ids) const;

  Pieces starts_, continuations_;
  int32_t unknown_id_;
  size_t longest_word_, longest_piece_ = 0;  // in code points, and in bytes
  std::vector<std::string> added_tokens_;
  bool starts_added_token_[256] = {};

  mutable std::shared_mutex spellings_mutex_;
  Spellings spellings_;
  std::array<const std::string*, 128> ascii_spellings_ = {};  // into spellings_, so that ASCII is not hashed
};

}  // namespace jax_ops
