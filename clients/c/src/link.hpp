// A connection that carries whole messages.
#pragma once

#include <algorithm>
#include <chrono>
#include <memory>
#include <string>

#include "memory.hpp"

namespace stepwire {

class Table;

// Seconds on a clock that only goes forward. A deadline is such a time, or infinity.
inline double now() {
    const auto time = std::chrono::steady_clock::now().time_since_epoch();
    return std::chrono::duration<double>(time).count();
}

inline double seconds_until(double deadline, double at_most) {
    return std::clamp(deadline - now(), 0.0, at_most);
}

// How long the server may take over each part of the handshake.
constexpr double kHandshakeTimeout = 20;

// The connection could not be made or has ended, which is worth another try.
struct LinkDown : std::runtime_error {
    using std::runtime_error::runtime_error;
};

struct Address {
    // Throws std::invalid_argument.
    explicit Address(const std::string& text);

    std::string text;
    bool is_shm = false;
    std::string host;  // or the name of a shm:// address
    std::uint16_t port = 0;
    std::string path;
};

class Link {
public:
    virtual ~Link() = default;

    // A failure shows in `receive`, after whatever the server said last.
    virtual void send(const Bytes& message) = 0;
    // Returns false if no message has come by the deadline, or once the table has a request. With
    // `spin` it may stay awake for a moment first. Throws LinkDown and ProtocolError.
    virtual bool receive(Bytes& message, double deadline, bool spin) = 0;
    // Those of the oldest message that had any.
    virtual std::vector<Descriptor> take_files() { return {}; }
    // That part of the shared memory, or null if the link has none. Throws ProtocolError.
    virtual std::uint8_t* shared_memory(std::uint64_t, std::size_t) { return nullptr; }

    // Who the server is, in words, if it is on this machine and neither this user nor root.
    virtual std::string stranger() { return ""; }

    // The largest message to take. It is small until the server has proved who it is.
    std::size_t limit = 1 << 20;
    std::shared_ptr<Table> table;  // the newest that has come on this link

protected:
    void check_size(std::size_t size) const {
        if (size > limit)
            throw ProtocolError("a message has more than " + std::to_string(limit) + " bytes");
    }
};

std::unique_ptr<Link> dial(const Address& address, double keepalive);
std::unique_ptr<Link> dial_websocket(const Address& address, double keepalive);
std::unique_ptr<Link> dial_shm(const Address& address);

}  // namespace stepwire
