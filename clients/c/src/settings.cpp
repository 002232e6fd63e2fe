#include "settings.hpp"

#include <Poco/Environment.h>

#include <charconv>
#include <climits>
#include <cstdio>
#include <cstdlib>

namespace stepwire {
namespace {

constexpr int kMostEnvs = 1 << 20;

std::optional<std::size_t> whole_number(const char* argument, std::optional<int> given,
                                        const char* name, int least, int most) {
    const std::string text = given ? std::to_string(*given) : variable(name);
    if (text.empty()) return std::nullopt;
    int number = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    if (error != std::errc() || *end || number < least || number > most)
        throw std::invalid_argument((given ? argument : name) + (" is '" + printable(text)) +
                                    "', and must be a whole number from " + std::to_string(least) +
                                    " to " + std::to_string(most));
    return number;
}

}  // namespace

std::string variable(const char* name, const char* otherwise) {
    const char* value = std::getenv(name);
    return value && *value ? value : otherwise;
}

Settings::Settings()
    : name(Poco::Environment::nodeName()),
      log([](const std::string& line) { std::fprintf(stderr, "stepwire: %s\n", line.c_str()); }) {}

std::size_t Settings::num_envs() const {
    return whole_number("num_envs", given_num_envs, "STEPWIRE_NUM_ENVS", 1, kMostEnvs).value_or(1);
}

std::optional<std::size_t> Settings::first_slot() const {
    return whole_number("first_slot", given_first_slot, "STEPWIRE_FIRST_SLOT", 0, INT_MAX);
}

}  // namespace stepwire
