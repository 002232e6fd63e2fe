// A stepwire client that serves Pendulums. The protocol is in docs/protocol.md.
//
//     STEPWIRE_CONNECT=ws://127.0.0.1:8800 pendulum [NUM_ENVS [FIRST_SLOT]]

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

#include <charconv>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <stdexcept>
#include <string>
#include <thread>

#include "link.hpp"
#include "pendulum.hpp"

using namespace std::chrono_literals;
using Envs = std::vector<Pendulum>;

// Thrown, since the server may say `stop` in place of any message.
struct Stop {
    std::string code, reason;
};

json receive(Link& link) {
    json message = link.receive();
    if (message.at("type") == "stop") throw Stop{message.at("code"), message.value("reason", "")};
    return message;
}

// The handshake

Bytes random_bytes() {
    Bytes bytes(16);
    if (RAND_bytes(bytes.data(), int(bytes.size())) != 1) throw std::runtime_error("no entropy");
    return bytes;
}

Bytes proof(const std::string& token, const std::string& side, const Bytes& ours,
            const Bytes& theirs) {
    if (token.empty()) return {};
    Bytes text(side.begin(), side.end()), digest(32);
    text.insert(text.end(), ours.begin(), ours.end());
    text.insert(text.end(), theirs.begin(), theirs.end());
    HMAC(EVP_sha256(), token.data(), int(token.size()), text.data(), text.size(), digest.data(),
         nullptr);
    return digest;
}

// A box from -high to high.
json box(const std::vector<double>& high) {
    std::vector<double> low;
    for (const double bound : high) low.push_back(-bound);
    return {{"type", "box"}, {"dtype", "<f4"}, {"shape", json::array({high.size()})},
            {"low", low}, {"high", high}};
}

void join(Link& link, const std::string& token, std::size_t num_envs, const json& first_slot) {
    const Bytes ours = random_bytes();
    link.send({{"type", "hello"}, {"versions", json::array({1})}, {"nonce", bin(ours)}});
    const Bytes theirs = receive(link).at("nonce").get_binary();
    link.send({
        {"type", "join"},
        {"id", bin(random_bytes())},
        {"name", "pendulum.cpp"},
        {"num_envs", num_envs},
        {"first_slot", first_slot},
        {"observation_space", box({1, 1, Pendulum::max_speed})},
        {"action_space", box({Pendulum::max_torque})},
        {"features", json::array({"same_step", "seed"})},
        {"proof", bin(proof(token, "client", ours, theirs))},
    });
    const Bytes given = receive(link).value("proof", json::binary({})).get_binary();
    const Bytes right = proof(token, "server", ours, theirs);
    if (token.empty()) return;
    if (given.size() != right.size() || CRYPTO_memcmp(given.data(), right.data(), right.size()))
        throw std::runtime_error("the server does not have the token in STEPWIRE_TOKEN");
}

// The requests

json observations(const Envs& envs) {
    std::vector<Pendulum::Observation> rows;
    for (const Pendulum& env : envs) rows.push_back(env.observe());
    return json::array({bin(rows)});  // A box is one leaf, so there is one column.
}

json reset(Envs& envs, const json& request) {
    const json seeds = request.value("seeds", json());
    for (std::size_t i = 0; i < envs.size(); ++i) {
        if (!seeds.is_null() && !seeds.at(i).is_null()) envs[i].seed(seeds[i]);
        envs[i].reset();
    }
    return {{"type", "result"}, {"observations", observations(envs)}};
}

json step(Envs& envs, const json& request) {
    const Bytes& data = request.at("actions").at(0).at("data").get_binary();
    std::vector<float> actions(envs.size());
    if (data.size() != actions.size() * sizeof(float))
        throw std::runtime_error("expected one float32 for each env");
    std::memcpy(actions.data(), data.data(), data.size());

    std::vector<double> rewards(envs.size());
    Bytes terminated(envs.size()), truncated(envs.size());
    json finals = json::array();
    for (std::size_t i = 0; i < envs.size(); ++i) {
        rewards[i] = envs[i].step(actions[i]);
        truncated[i] = envs[i].truncated();
        // `autoreset` is always true for a client that lists only `same_step`.
        if (truncated[i]) {
            const json last = {{"$", "array"}, {"dtype", "<f4"}, {"shape", json::array({3})},
                               {"data", bin(envs[i].observe())}};
            finals.push_back({{"env", i}, {"observation", last}});
            envs[i].reset();
        }
    }
    return {{"type", "result"}, {"observations", observations(envs)}, {"rewards", bin(rewards)},
            {"terminated", bin(terminated)}, {"truncated", bin(truncated)}, {"finals", finals}};
}

json answer(Envs& envs, const json& request) {
    try {
        if (request.at("type") == "reset") return reset(envs, request);
        if (request.at("type") == "step") return step(envs, request);
        throw std::runtime_error("unknown request " + request.at("type").dump());
    } catch (const std::exception& error) {
        return {{"type", "failure"}, {"message", error.what()}};
    }
}

// The connection

std::string variable(const char* name, const char* otherwise) {
    const char* value = std::getenv(name);
    return value && *value ? value : otherwise;
}

// The client may start before the server, and a tunnel or a proxy may answer in its place.
Link dial(const Poco::URI& address) {
    for (bool first = true;; first = false) {
        try {
            return Link(address);
        } catch (const Poco::Exception& error) {
            if (first)
                std::cerr << "waiting for " << address.toString() << ": " << error.displayText()
                          << '\n';
            std::this_thread::sleep_for(250ms);
        }
    }
}

int run(const Poco::URI& address, std::size_t num_envs, const json& first_slot) {
    const std::string token = variable("STEPWIRE_TOKEN", "");
    Envs envs(num_envs);
    for (int resyncs = 0; resyncs < 5;) {
        Link link = dial(address);
        try {
            join(link, token, num_envs, first_slot);
            for (;;) {
                const json request = receive(link);
                // A third request shows that the server accepted both a reset and a step.
                if (request.at("seq") > 2) resyncs = 0;
                json reply = answer(envs, request);
                reply["seq"] = request.at("seq");
                link.send(reply);
            }
        } catch (const Stop& stop) {
            std::cerr << stop.code << ": " << stop.reason << '\n';
            if (stop.code == "done" || stop.code == "full") return 0;
            if (stop.code == "resync") ++resyncs;
            else if (stop.code == "wait") std::this_thread::sleep_for(1s);
            else return 1;
        }
    }
    throw std::runtime_error("giving up after five resyncs in a row");
}

std::size_t count(const std::string& text) {
    std::uint16_t value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || *end)
        throw std::runtime_error("expected a number up to 65535, not " + text);
    return value;
}

int main(int argc, char** argv) {
    std::signal(SIGPIPE, SIG_IGN);
    try {
        const std::size_t num_envs = argc > 1 ? count(argv[1]) : 1;
        if (argc > 3 || num_envs == 0)
            throw std::runtime_error("usage: pendulum [NUM_ENVS [FIRST_SLOT]]");
        const Poco::URI address(variable("STEPWIRE_CONNECT", "ws://127.0.0.1:8800"));
        if (address.getScheme() != "ws")
            throw std::runtime_error("STEPWIRE_CONNECT must be ws://HOST:PORT");
        return run(address, num_envs, argc > 2 ? json(count(argv[2])) : json());
    } catch (const Poco::Exception& error) {
        std::cerr << "pendulum: " << error.displayText() << '\n';
    } catch (const std::exception& error) {
        std::cerr << "pendulum: " << error.what() << '\n';
    }
    return 1;
}
