// What the user declares and sets before a client starts.
#pragma once

#include <functional>
#include <optional>

#include "space.hpp"

namespace stepwire {

// An environment variable's value, unless it is missing or empty.
std::string variable(const char* name, const char* otherwise = "");

struct Settings {
    Settings();

    // What was set, or else what the environment says. These throw for a value out of range.
    std::size_t num_envs() const;
    std::optional<std::size_t> first_slot() const;

    Space observations{"observation"}, actions{"action"};
    std::string address = variable("STEPWIRE_CONNECT", "ws://127.0.0.1:8800");
    std::string token = variable("STEPWIRE_TOKEN");
    bool insecure = variable("STEPWIRE_INSECURE") == "1";
    std::string name;
    std::optional<int> given_num_envs, given_first_slot;
    double connect_timeout = -1, reconnect_timeout = 120, keepalive = 4;
    int render_fps = 0;  // 0 if the envs do not render
    bool can_replay = false;
    std::function<void(const std::string&)> log;
};

}  // namespace stepwire
