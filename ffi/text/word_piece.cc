#include "text/word_piece.h"

#include <algorithm>
#include <bit>
#include <mutex>

namespace jax_ops {
namespace {

bool StartsCharacter(char byte) { return (byte & 0xc0) != 0x80; }

// Removes the first code point of a text that is not empty.
uint32_t PopCodePoint(std::string_view& text) {
  const auto first = static_cast<unsigned char>(text[0]);
  const size_t leading_ones = std::countl_one(first),
               bytes = std::clamp<size_t>(leading_ones, 1, text.size());
  uint32_t code = first & (0x7f >> leading_ones);
  for (size_t i = 1; i < bytes; ++i) code = code << 6 | (text[i] & 0x3f);
  text.remove_prefix(bytes);
  return code;
}

}  // namespace

WordPiece::WordPiece(const std::unordered_map<std::string, int32_t>& vocabulary,
                     const std::string& continuation_prefix, int32_t unknown_id, size_t longest_word,
                     std::vector<std::string> added_tokens)
    : unknown_id_(unknown_id), longest_word_(longest_word), added_tokens_(std::move(added_tokens)) {
  for (const auto& [piece, id] : vocabulary) {
    starts_[piece] = id;
    if (piece.starts_with(continuation_prefix)) continuations_[piece.substr(continuation_prefix.size())] = id;
    longest_piece_ = std::max(longest_piece_, piece.size());
  }
  for (const std::string& token : added_tokens_)
    starts_added_token_[static_cast<unsigned char>(token[0])] = true;
}

void WordPiece::Learn(const Spellings& spellings) {
  const std::unique_lock lock(spellings_mutex_);
  for (const auto& [code, spelling] : spellings) {
    const std::string& kept = spellings_[code] = spelling;
    if (code < ascii_spellings_.size()) ascii_spellings_[code] = &kept;
  }
}

const std::string* WordPiece::FindSpelling(uint32_t code) const {
  if (code < ascii_spellings_.size()) return ascii_spellings_[code];
  const auto found = spellings_.find(code);
  return found == spellings_.end() ? nullptr : &found->second;
}

std::vector<std::optional<Ids>> WordPiece::Encode(const std::vector<std::string_view>& texts,
                                                  size_t limit) const {
  const std::shared_lock lock(spellings_mutex_);
  std::vector<std::optional<Ids>> encoded;
  for (const std::string_view text : texts) encoded.push_back(EncodeText(text, limit));
  return encoded;
}

std::optional<Ids> WordPiece::EncodeText(std::string_view text, size_t limit) const {
  Ids ids;
  std::string word;
  while (!text.empty() && ids.size() < limit) {
    if (starts_added_token_[static_cast<unsigned char>(text[0])] &&
        std::ranges::any_of(added_tokens_,
                            [&](const std::string& token) { return text.starts_with(token); })) {
      return std::nullopt;
    }
    const std::string* spelling = FindSpelling(PopCodePoint(text));
    if (!spelling) return std::nullopt;
    for (const char byte : *spelling) {
      if (byte != ' ') {
        word += byte;
      } else {
        AppendWord(word, ids);
        word.clear();
      }
    }
  }
  AppendWord(word, ids);
  ids.resize(std::min(ids.size(), limit));
  return ids;
}

// Takes the longest piece again and again. A word that is too long, or that cannot be finished, is unknown.
void WordPiece::AppendWord(std::string_view word, Ids& ids) const {
  const size_t before = ids.size();
  bool known = word.size() <= longest_word_ ||
               static_cast<size_t>(std::ranges::count_if(word, StartsCharacter)) <= longest_word_;
  for (const Pieces* pieces = &starts_; known && !word.empty(); pieces = &continuations_) {
    known = false;
    for (size_t bytes = std::min(word.size(), longest_piece_); bytes > 0 && !known; --bytes) {
      if (const auto found = pieces->find(word.substr(0, bytes)); (known = found != pieces->end())) {
        ids.push_back(found->second);
        word.remove_prefix(bytes);
      }
    }
  }
  if (!known) {
    ids.resize(before);
    ids.push_back(unknown_id_);
  }
}

}  // namespace jax_ops
