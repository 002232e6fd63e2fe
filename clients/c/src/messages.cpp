#include "messages.hpp"

#include <algorithm>

namespace stepwire {
namespace {

constexpr int kDeepestMessage = 512;
constexpr std::size_t kLongestPrinted = 4000;

// The parser recurses, so a first pass stops at a depth that any stack can hold.
class DepthCheck final : public Json::json_sax_t {
public:
    bool start_object(std::size_t) override { return ++depth_ <= kDeepestMessage; }
    bool start_array(std::size_t) override { return ++depth_ <= kDeepestMessage; }
    bool end_object() override { return --depth_ >= 0; }
    bool end_array() override { return --depth_ >= 0; }
    bool null() override { return true; }
    bool boolean(bool) override { return true; }
    bool number_integer(number_integer_t) override { return true; }
    bool number_unsigned(number_unsigned_t) override { return true; }
    bool number_float(number_float_t, const string_t&) override { return true; }
    bool string(string_t&) override { return true; }
    bool binary(binary_t&) override { return true; }
    bool key(string_t&) override { return true; }
    bool parse_error(std::size_t, const std::string&, const Json::exception&) override {
        return false;
    }

private:
    int depth_ = 0;
};

const Json& expect(bool holds, const Json& value, const std::string& wanted) {
    if (!holds) throw ProtocolError("it sent " + (value.type_name() + (" in place of " + wanted)));
    return value;
}

}  // namespace

void append_msgpack(Bytes& to, const Json& value) { Json::to_msgpack(value, to); }

Json read_msgpack(const std::uint8_t* data, std::size_t size) {
    DepthCheck check;
    if (!Json::sax_parse(data, data + size, &check, Json::input_format_t::msgpack))
        throw ProtocolError("a message is not msgpack, or is nested more than 512 deep");
    return Json::from_msgpack(data, data + size);
}

Bytes write_message(const Json& header) {
    Bytes message(sizeof(std::uint32_t));
    append_msgpack(message, header);
    const auto length = std::uint32_t(message.size() - sizeof(std::uint32_t));
    std::memcpy(message.data(), &length, sizeof length);
    return message;
}

Json read_message(const Bytes& message) {
    Cursor cursor(message);
    const auto length = cursor.number<std::uint32_t>();
    return read_msgpack(cursor.take(length), length);
}

const Json& field(const Json& map, const char* key) {
    static const Json nil;
    const auto found = map.find(key);
    return found == map.end() ? nil : *found;
}

std::uint64_t as_count(const Json& value) {
    const bool holds =
        value.is_number_unsigned() || (value.is_number_integer() && value.get<std::int64_t>() >= 0);
    return expect(holds, value, "a count").get<std::uint64_t>();
}

const Bytes& as_bytes(const Json& value) {
    return expect(value.is_binary(), value, "a bin").get_binary();
}

const std::string& as_text(const Json& value) {
    return expect(value.is_string(), value, "a str").get_ref<const std::string&>();
}

const Json& as_list(const Json& value) { return expect(value.is_array(), value, "a list"); }

std::string valid_utf8(const std::string& text) {
    if (std::all_of(text.begin(), text.end(), [](unsigned char each) { return each < 0x80; }))
        return text;
    return as_text(Json::parse(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace)));
}

std::string printable(const std::string& text) {
    const std::string quoted =
        Json(text.substr(0, kLongestPrinted)).dump(-1, ' ', true, Json::error_handler_t::replace);
    return quoted.substr(1, quoted.size() - 2);
}

}  // namespace stepwire
