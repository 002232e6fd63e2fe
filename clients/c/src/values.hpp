// The protocol's values, in which infos, options and seeds travel.
#pragma once

#include <optional>

#include "messages.hpp"

namespace stepwire {

constexpr std::size_t kLongestKey = 256;

// A map of values as a value itself, in which the key "$" needs another form.
Json dict_value(Json map);
// An entry of a value that stands for a dict, or nil.
const Json& dict_entry(const Json& dict, const char* key);
// Adds a value's numbers, in C order. Returns false if it holds anything else.
bool collect_numbers(const Json& value, std::vector<double>& numbers);
// A seed past 64 bits is hashed down to that.
std::optional<std::uint64_t> read_seed(const Json& value);

}  // namespace stepwire
