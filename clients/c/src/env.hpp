// One env, as the library knows it. To the user it is that env's task.
#pragma once

#include <optional>

#include "info.hpp"
#include "request.hpp"

namespace stepwire {

struct Outcome {
    double reward = 0;
    bool terminated = false, truncated = false;
};

// It owns the buffers that the user reads and writes, and what the env gave in the open request.
struct Env {
    enum class Status { Idle, Offered, Taken };

    Env(std::size_t index, const Space& observations, const Space& actions);

    // Forgets what it gave in the last request.
    void begin(std::size_t length);
    // Copies one sub-step's action out of the request, in the space's dtype. Throws
    // std::invalid_argument for one that the space has no place for.
    void load_action(const Request& request, const Space& space);
    // Adds that action, as it came, to action_digest.
    void digest_action(const Request& request, const Space& space);
    std::uint64_t digest_observation() const;
    // Sets the observation and the info aside as the episode's last.
    void keep_final(bool digested);

    std::size_t index;

    // The task.
    Status status = Status::Idle;
    stepwire_kind kind = STEPWIRE_RESET;
    std::optional<std::string> error;
    std::optional<std::uint64_t> seed;
    const Json* options = nullptr;
    std::vector<Bytes> action, observation;  // by leaf, so that each is aligned
    Info info;
    ArrayType frame_type;
    Bytes frame;
    Bytes state;  // being saved or restored
    std::size_t state_read = 0;

    // The open request.
    std::vector<Outcome> outcomes;  // by sub-step
    std::size_t steps_done = 0;
    bool has_final = false, has_saved = false;
    Bytes final_observation;
    Info final_info;
    std::uint64_t action_digest = 0, final_digest = 0;
    std::optional<std::string> cut_by;  // the contained error that ended its episode

    // The episode.
    bool was_reset = false, has_ended = false;
    std::optional<std::string> contained_error;
    std::vector<Bytes> good_observation;  // kept only while errors are contained
};

}  // namespace stepwire
