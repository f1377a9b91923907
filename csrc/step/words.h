// Reads a step's text word by word. Its errors name the line.
#pragma once

#include <c10/util/Exception.h>

#include <algorithm>
#include <charconv>
#include <span>
#include <string>
#include <string_view>

namespace torch_rnn::step {

class Words {
 public:
  explicit Words(std::string_view text) : text_(text) {}

  template <class... Parts>
  void require(bool holds, const Parts&... parts) const {
    TORCH_CHECK_VALUE(holds, "Scan: step, line ", std::ranges::count(text_.substr(0, at_), '\n') + 1, ": ", parts...);
  }

  // Of the last word.
  template <class... Parts>
  void expect(bool holds, const Parts&... expected) const {
    if (!holds) require(false, "expected ", expected..., ", got ", shown());
  }

  // Empty at the end of the text.
  std::string_view next() {
    while (at_ < text_.size() && is_space(text_[at_])) ++at_;
    const size_t begin = at_;
    while (at_ < text_.size() && !is_space(text_[at_])) ++at_;
    return last_ = text_.substr(begin, at_ - begin);
  }

  void keyword(std::string_view word) { expect(next() == word, "'", word, "'"); }

  size_t choice(std::span<const std::string_view> names, const char* meaning) {
    const size_t index = std::ranges::find(names, next()) - names.begin();
    expect(index < names.size(), meaning);
    return index;
  }

  int integer(const char* meaning, int least, int most) { return integer_in(next(), meaning, least, most); }
  bool flag() { return integer("a flag", 0, 1) != 0; }

  // These two read a piece of the last word.
  int integer_in(std::string_view piece, const char* meaning, int least, int most) const {
    int value = 0;
    expect(reads_all(piece, value) && value >= least && value <= most, meaning, " in [", least, ", ", most, "]");
    return value;
  }

  double number_in(std::string_view piece) const {
    double value = 0;
    expect(reads_all(piece, value), "a number");
    return value;
  }

 private:
  static bool is_space(char letter) { return letter == ' ' || (letter >= '\t' && letter <= '\r'); }

  template <class Number>
  static bool reads_all(std::string_view piece, Number& value) {
    const char* const end = std::to_address(piece.end());
    const auto [stop, error] = std::from_chars(std::to_address(piece.begin()), end, value);
    return error == std::errc() && stop == end;
  }

  // Short, and in ASCII: Python could not decode half a character.
  std::string shown() const {
    if (last_.empty()) return "the end of the text";
    std::string word(last_.substr(0, 32));
    std::ranges::replace_if(word, [](char letter) { return letter < ' ' || letter > '~'; }, '?');
    return "'" + word + (word.size() < last_.size() ? "...'" : "'");
  }

  std::string_view text_, last_;
  size_t at_ = 0;
};

}  // namespace torch_rnn::step
