// Serves Pendulums with the C library, which docs/envs/c-library.md describes.
//
//     STEPWIRE_CONNECT=ws://127.0.0.1:8800 pendulum [NUM_ENVS [FIRST_SLOT]]
//
// `make -C clients/cpp` builds it as clients/cpp/build/pendulum.

#include <stepwire.h>

#include <charconv>
#include <cstring>
#include <iostream>
#include <memory>
#include <string>
#include <vector>

#include "pendulum.hpp"

Pendulum& env_of(stepwire_task* task, void* envs) {
    return static_cast<Pendulum*>(envs)[stepwire_env(task)];
}

void observe(stepwire_task* task, const Pendulum& env) {
    const Pendulum::Observation seen = env.observe();
    std::memcpy(stepwire_observation(task, nullptr), seen.data(), sizeof seen);
}

void reset(stepwire_task* task, void* envs) {
    Pendulum& env = env_of(task, envs);
    if (std::uint64_t seed; stepwire_seed(task, &seed)) env.seed(seed);
    env.reset();
    observe(task, env);
}

void step(stepwire_task* task, void* envs) {
    Pendulum& env = env_of(task, envs);
    const double reward = env.step(*static_cast<const float*>(stepwire_action(task, nullptr)));
    stepwire_outcome(task, reward, false, env.truncated());
    observe(task, env);
}

void save(stepwire_task* task, void* envs) {
    const std::string state = env_of(task, envs).generator_state();
    stepwire_save(task, state.data(), state.size());
}

void restore(stepwire_task* task, void* envs) {
    std::string state(stepwire_saved_size(task), '\0');
    stepwire_saved(task, state.data(), state.size());
    env_of(task, envs).set_generator_state(state);
}

// Returns -1 for anything but a number up to 65535.
int count(const char* text) {
    std::uint16_t value = 0;
    const auto [end, error] = std::from_chars(text, text + std::strlen(text), value);
    return error != std::errc() || *end ? -1 : value;
}

int main(int argc, char** argv) {
    if (argc > 3 || (argc > 1 && count(argv[1]) < 1) || (argc > 2 && count(argv[2]) < 0)) {
        std::cerr << "usage: pendulum [NUM_ENVS [FIRST_SLOT]], with numbers up to 65535\n";
        return 1;
    }
    const std::unique_ptr<stepwire_client, void (*)(stepwire_client*)> owner(stepwire_create(),
                                                                            stepwire_destroy);
    stepwire_client* client = owner.get();
    stepwire_set_name(client, "pendulum.cpp");
    if (argc > 1) stepwire_set_num_envs(client, count(argv[1]));
    if (argc > 2) stepwire_set_first_slot(client, count(argv[2]));

    const int three = 3, one = 1;
    const double low[] = {-1, -1, -Pendulum::max_speed}, high[] = {1, 1, Pendulum::max_speed};
    stepwire_box_with_bounds(client, STEPWIRE_OBSERVATION, nullptr, STEPWIRE_FLOAT32, 1, &three,
                             low, high);
    stepwire_box(client, STEPWIRE_ACTION, nullptr, STEPWIRE_FLOAT32, 1, &one, -Pendulum::max_torque,
                 Pendulum::max_torque);

    std::vector<Pendulum> envs(stepwire_num_envs(client));
    const stepwire_handlers handlers = {reset, step, nullptr, save, restore};
    return stepwire_serve(client, &handlers, envs.data());
}
