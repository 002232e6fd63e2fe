// The C interface: making a client, its settings and its spaces.

#include <cmath>

#include "handles.hpp"

using namespace stepwire;

namespace {

template <class Change>
stepwire_status configure(stepwire_client* client, const char* function, const Change& change) {
    return guarded(client, [&] {
        try {
            if (client->running)
                throw std::invalid_argument("call it before stepwire_serve or stepwire_poll");
            change(client->settings);
        } catch (const std::invalid_argument& error) {
            throw std::invalid_argument(function + (": " + std::string(error.what())));
        }
        return STEPWIRE_OK;
    });
}

template <class MakeLeaf>
stepwire_status declare(stepwire_client* client, const char* function, stepwire_role role,
                        const char* key, const MakeLeaf& make) {
    return configure(client, function, [&](Settings& settings) {
        if (role != STEPWIRE_OBSERVATION && role != STEPWIRE_ACTION)
            throw std::invalid_argument("the role must be STEPWIRE_OBSERVATION or STEPWIRE_ACTION");
        (role == STEPWIRE_ACTION ? settings.actions : settings.observations).add(key, make());
    });
}

}  // namespace

stepwire_client* stepwire_create(void) try { return new stepwire_client; } catch (...) {
    return nullptr;
}

void stepwire_destroy(stepwire_client* client) {
    guarded(client, [&] {
        if (client->running) client->running->leave("its program called stepwire_destroy");
        return STEPWIRE_OK;
    });
    delete client;
}

const char* stepwire_error(const stepwire_client* client) {
    if (!client || (client->has_failed && client->error.empty())) return "there is no memory";
    return client->error.c_str();
}

stepwire_status stepwire_set_address(stepwire_client* client, const char* address) {
    return configure(client, __func__, [&](Settings& settings) {
        settings.address = not_null(address, "the address");
        Address{settings.address};
    });
}

stepwire_status stepwire_set_token(stepwire_client* client, const char* token) {
    return configure(client, __func__,
                     [&](Settings& settings) { settings.token = not_null(token, "the token"); });
}

stepwire_status stepwire_set_insecure(stepwire_client* client, int insecure) {
    return configure(client, __func__, [&](Settings& settings) { settings.insecure = insecure; });
}

stepwire_status stepwire_set_num_envs(stepwire_client* client, int num_envs) {
    return configure(client, __func__, [&](Settings& settings) {
        settings.given_num_envs = num_envs;
        settings.num_envs();
    });
}

stepwire_status stepwire_set_first_slot(stepwire_client* client, int first_slot) {
    return configure(client, __func__, [&](Settings& settings) {
        settings.given_first_slot = first_slot;
        settings.first_slot();
    });
}

stepwire_status stepwire_set_name(stepwire_client* client, const char* name) {
    return configure(client, __func__,
                     [&](Settings& settings) { settings.name = not_null(name, "the name"); });
}

stepwire_status stepwire_set_timeouts(stepwire_client* client, double connect, double reconnect) {
    return configure(client, __func__, [&](Settings& settings) {
        if (std::isnan(connect) || std::isnan(reconnect))
            throw std::invalid_argument("a timeout must not be NaN");
        settings.connect_timeout = connect;
        settings.reconnect_timeout = reconnect;
    });
}

stepwire_status stepwire_set_keepalive(stepwire_client* client, double seconds) {
    return configure(client, __func__, [&](Settings& settings) {
        if (!(seconds >= 0.02 && seconds <= 3600))
            throw std::invalid_argument("the seconds must be from 0.02 to 3600");
        settings.keepalive = seconds;
    });
}

stepwire_status stepwire_set_log(stepwire_client* client, void (*log)(const char*, void*),
                                 void* user) {
    return configure(client, __func__, [&](Settings& settings) {
        settings.log = [log, user](const std::string& line) {
            if (log) log(line.c_str(), user);
        };
    });
}

stepwire_status stepwire_enable_render(stepwire_client* client, int frames_per_second) {
    return configure(client, __func__, [&](Settings& settings) {
        if (frames_per_second < 1)
            throw std::invalid_argument("frames_per_second must be at least 1");
        settings.render_fps = frames_per_second;
    });
}

stepwire_status stepwire_enable_replay(stepwire_client* client) {
    return configure(client, __func__, [](Settings& settings) { settings.can_replay = true; });
}

int stepwire_num_envs(stepwire_client* client) {
    int count = 0;
    guarded(client, [&] {
        count = int(client->settings.num_envs());
        return STEPWIRE_OK;
    });
    return count;
}

stepwire_status stepwire_box(stepwire_client* client, stepwire_role role, const char* key,
                             stepwire_dtype dtype, int ndim, const int* shape, double low,
                             double high) {
    return declare(client, __func__, role, key, [&] {
        return Leaf::box({Dtype::of(dtype), ndim, shape}, &low, &high, false);
    });
}

stepwire_status stepwire_box_with_bounds(stepwire_client* client, stepwire_role role,
                                         const char* key, stepwire_dtype dtype, int ndim,
                                         const int* shape, const double* low, const double* high) {
    return declare(client, __func__, role, key,
                   [&] { return Leaf::box({Dtype::of(dtype), ndim, shape}, low, high, true); });
}

stepwire_status stepwire_image(stepwire_client* client, const char* key, int height, int width,
                               int channels) {
    const int shape[] = {height, width, channels};
    const double low = 0, high = 255;
    return declare(client, __func__, STEPWIRE_OBSERVATION, key, [&] {
        return Leaf::box({Dtype::of(STEPWIRE_UINT8), 3, shape}, &low, &high, false);
    });
}

stepwire_status stepwire_discrete(stepwire_client* client, stepwire_role role, const char* key,
                                  int n) {
    return declare(client, __func__, role, key, [&] { return Leaf::discrete(n); });
}

stepwire_status stepwire_multi_discrete(stepwire_client* client, stepwire_role role,
                                        const char* key, int count, const int* n) {
    return declare(client, __func__, role, key, [&] { return Leaf::multi_discrete(count, n); });
}

stepwire_status stepwire_multi_binary(stepwire_client* client, stepwire_role role, const char* key,
                                      int count) {
    return declare(client, __func__, role, key, [&] { return Leaf::multi_binary(count); });
}
