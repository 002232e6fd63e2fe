// Messages with a msgpack header, and the text in them.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "bytes.hpp"

namespace stepwire {

// Ordered, since an info's keys must arrive in the order in which they were given.
using Json = nlohmann::ordered_json;

void append_msgpack(Bytes& to, const Json& value);
Json read_msgpack(const std::uint8_t* data, std::size_t size);

Bytes write_message(const Json& header);
Json read_message(const Bytes& message);

// A map's entry, or nil if it has none.
const Json& field(const Json& map, const char* key);
// These throw a ProtocolError for a value of another type.
std::uint64_t as_count(const Json& value);
const Bytes& as_bytes(const Json& value);
const std::string& as_text(const Json& value);
const Json& as_list(const Json& value);

// With whatever is not UTF-8 replaced, which the server would refuse.
std::string valid_utf8(const std::string& text);
// The server's text, made safe for a terminal.
std::string printable(const std::string& text);

}  // namespace stepwire
