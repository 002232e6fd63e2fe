// A request, read from a frame or from msgpack, with all of its sizes checked.
#pragma once

#include "space.hpp"

namespace stepwire {

enum Op : std::uint8_t { kSkip = 0, kStep = 1, kReset = 2 };
enum ResetIf : std::uint8_t { kIfTerminated = 1, kIfTruncated = 2, kAlways = 4 };

// It owns the message that its action columns point into, so it can be moved but not copied.
struct Request {
    enum class Type { Reset, Step, Chunk, Call, Table, Stop };

    struct Column {
        Dtype dtype;  // the trainer's, which need not be the space's
        const std::uint8_t* data;
    };

    Request() = default;
    Request(Request&&) = default;
    Request& operator=(Request&&) = default;

    // Throws ProtocolError.
    static Request read(Bytes message, std::size_t num_envs, const Space& observations,
                        const Space& actions);

    // One env's entry of `seeds`, `options` or `generators`, or nil.
    const Json& entry(const char* list, std::size_t env) const;

    Type type = Type::Step;
    std::uint64_t seq = 0;
    std::size_t length = 1;  // of sub-steps
    bool quiet = false, spin = false;
    Bytes ops;
    Bytes reset_if;  // for a step too, where it stands for `autoreset`
    std::vector<Column> actions;
    std::vector<std::uint64_t> into;
    std::vector<std::size_t> called;  // a call's envs
    std::string unreadable;           // why the actions cannot be used, if they cannot
    Json header;                      // of a frame, it has at most the seeds
    Bytes frame;
};

}  // namespace stepwire
