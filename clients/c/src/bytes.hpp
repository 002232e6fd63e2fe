// Writing bytes, and reading them without going past their end.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <vector>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "numbers are sent as they lie in memory");

namespace stepwire {

using Bytes = std::vector<std::uint8_t>;

// The server sent what the protocol does not allow.
struct ProtocolError : std::runtime_error {
    using std::runtime_error::runtime_error;
};

inline void append(Bytes& to, const void* data, std::size_t size) {
    const auto* first = static_cast<const std::uint8_t*>(data);
    to.insert(to.end(), first, first + size);
}

inline void append(Bytes& to, const Bytes& data) { append(to, data.data(), data.size()); }

template <class Number>
void append_number(Bytes& to, Number number) {
    append(to, &number, sizeof number);
}

// From an address that need not be aligned.
template <class Number>
Number load(const std::uint8_t* from) {
    Number number;
    std::memcpy(&number, from, sizeof number);
    return number;
}

// Reads a message from its start. It owns only the position.
class Cursor {
public:
    explicit Cursor(const Bytes& bytes) : at_(bytes.data()), left_(bytes.size()) {}

    std::size_t left() const { return left_; }

    // The next `count` items of `size` bytes. It divides, since their product could overflow.
    const std::uint8_t* take(std::uint64_t count, std::size_t size = 1) {
        if (count > left_ / size) throw ProtocolError("a message is cut short");
        const std::uint8_t* start = at_;
        at_ += count * size;
        left_ -= count * size;
        return start;
    }

    template <class Number>
    Number number() {
        return load<Number>(take(sizeof(Number)));
    }

private:
    const std::uint8_t* at_;
    std::size_t left_;
};

}  // namespace stepwire
