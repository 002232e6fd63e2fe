// One attempt to reach the server and join its run.
#pragma once

#include <atomic>

#include "link.hpp"
#include "settings.hpp"
#include "welcome.hpp"

namespace stepwire {

// The `join` message with a new id, and without its proof.
Json introduction(const Settings& settings);

// The server's answer to a handshake: a link and a welcome, or else a `stop`.
struct Answer {
    std::unique_ptr<Link> link;
    Welcome welcome;
    Json stop;
};

// It blocks, so it runs in a thread of its own. Throws LinkDown if it is worth another try.
Answer shake_hands(const Address& address, const Settings& settings, Json join,
                   const std::atomic<bool>& cancelled);

}  // namespace stepwire
