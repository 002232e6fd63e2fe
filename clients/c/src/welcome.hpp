// What the server chose for a run.
#pragma once

#include "bytes.hpp"

namespace stepwire {

struct Welcome {
    Bytes run;
    bool columns = false, digest = false, replay = false, contain_errors = false;
    std::uint64_t max_message_bytes = 0;
};

}  // namespace stepwire
