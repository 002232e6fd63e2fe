#include "env.hpp"

#include <xxhash.h>

#include <sstream>

namespace stepwire {
namespace {

const std::uint8_t* action_of(const Env& env, const Request& request, const Leaf& leaf,
                              const Request::Column& column) {
    const std::size_t row = env.index * request.length + env.steps_done;
    return column.data + row * leaf.type.count * column.dtype.size;
}

}  // namespace

Env::Env(std::size_t index, const Space& observations, const Space& actions) : index(index) {
    for (const Leaf& leaf : observations.leaves()) observation.emplace_back(leaf.type.bytes());
    for (const Leaf& leaf : actions.leaves()) action.emplace_back(leaf.type.bytes());
}

void Env::begin(std::size_t length) {
    info.clear();
    outcomes.assign(length, {});
    steps_done = action_digest = final_digest = 0;
    has_final = has_saved = false;
    cut_by.reset();
    seed.reset();
    options = nullptr;
    frame.clear();
}

void Env::load_action(const Request& request, const Space& space) {
    for (std::size_t at = 0; at < action.size(); ++at) {
        const Leaf& leaf = space.leaves()[at];
        const Dtype given = request.actions[at].dtype, wanted = leaf.type.dtype;
        const std::uint8_t* from = action_of(*this, request, leaf, request.actions[at]);
        if (given == wanted && leaf.choices.empty()) {
            std::memcpy(action[at].data(), from, action[at].size());
            continue;
        }
        for (std::size_t element = 0; element < leaf.type.count; ++element) {
            const long double number = given.read(from + element * given.size);
            const bool is_choice =
                leaf.choices.empty() || (number >= 0 && number < leaf.choices[element]);
            if (!is_choice || !wanted.holds(number)) {
                std::ostringstream message;
                message << space.name_of(leaf) << " holds " << number << ", outside its space";
                throw std::invalid_argument(message.str());
            }
            wanted.write(number, action[at].data() + element * wanted.size);
        }
    }
}

void Env::digest_action(const Request& request, const Space& space) {
    for (std::size_t at = 0; at < action.size(); ++at) {
        const Leaf& leaf = space.leaves()[at];
        const Request::Column& column = request.actions[at];
        action_digest = XXH3_64bits_withSeed(action_of(*this, request, leaf, column),
                                             leaf.type.count * column.dtype.size, action_digest);
    }
}

std::uint64_t Env::digest_observation() const {
    std::uint64_t digest = 0;
    for (const Bytes& leaf : observation)
        digest = XXH3_64bits_withSeed(leaf.data(), leaf.size(), digest);
    return digest;
}

void Env::keep_final(bool digested) {
    has_final = true;
    if (digested) final_digest = digest_observation();
    final_observation.clear();
    for (const Bytes& leaf : observation) append(final_observation, leaf);
    std::swap(info, final_info);
}

}  // namespace stepwire
