// What the C interface's pointers point to, and the guard that keeps exceptions out of it.
#pragma once

#include "client.hpp"

struct stepwire_task {
    stepwire_client* owner;
    stepwire::Env* env;
};

// It owns the settings, the client once that has started, and the first error.
struct stepwire_client {
    stepwire::Settings settings;
    std::optional<stepwire::Client> running;
    std::vector<stepwire_task> tasks;  // by env
    bool has_failed = false;
    std::string error;
};

namespace stepwire {

// What the exception that is being handled says.
inline std::string current_error() {
    try {
        throw;
    } catch (const std::exception& error) {
        return error.what();
    } catch (...) {
        return "an exception that is no std::exception";
    }
}

// Makes the exception that is being handled the client's error.
inline void fail_client(stepwire_client& client) noexcept try {
    client.has_failed = true;
    try {
        throw;
    } catch (const ProtocolError& error) {
        client.error = printable(client.settings.address) +
                       " is not a working stepwire server: " + error.what();
    } catch (...) {
        client.error = current_error();
    }
    if (client.running) client.running->leave(client.error);
    client.settings.log(client.error);
} catch (...) {  // there is no memory even for the message
}

// Runs `work`, which returns a status, unless the client has failed.
template <class Work>
stepwire_status guarded(stepwire_client* client, const Work& work) noexcept {
    if (!client || client->has_failed) return STEPWIRE_ERROR;
    try {
        return work();
    } catch (...) {
        fail_client(*client);
        return STEPWIRE_ERROR;
    }
}

template <class Pointer>
Pointer not_null(Pointer pointer, const char* name) {
    if (!pointer) throw std::invalid_argument(name + std::string(" must not be NULL"));
    return pointer;
}

}  // namespace stepwire
