#include "handshake.hpp"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "calls.hpp"

namespace stepwire {
namespace {

constexpr double kBetweenLooksAtCancel = 0.05;
// POCO counts a frame's bytes in an int.
constexpr std::uint64_t kLargestMessage = (std::uint64_t(1) << 31) - 1024;

Bytes random_bytes() {
    Bytes bytes(16);
    if (RAND_bytes(bytes.data(), int(bytes.size())) != 1)
        throw std::runtime_error("OpenSSL has no random bytes to give");
    return bytes;
}

Bytes prove(const std::string& token, const std::string& side, const Bytes& nonces) {
    if (token.empty()) return {};
    Bytes text(side.begin(), side.end()), proof(32);
    append(text, nonces);
    if (!HMAC(EVP_sha256(), token.data(), int(token.size()), text.data(), text.size(), proof.data(),
              nullptr))
        throw std::runtime_error("OpenSSL cannot compute HMAC-SHA256");
    return proof;
}

bool is_proof(const Json& given, const Bytes& right) {
    return given.is_binary() && as_bytes(given).size() == right.size() &&
           CRYPTO_memcmp(as_bytes(given).data(), right.data(), right.size()) == 0;
}

// Equal to the server's only if it can look this process up by its id. Empty if unknown.
std::string machine() {
    std::string boot;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
    std::error_code ignored;
    const std::string self = std::filesystem::read_symlink("/proc/self", ignored);
    const std::string pids = std::filesystem::read_symlink("/proc/self/ns/pid", ignored);
    if (boot.empty() || pids.empty() || self != std::to_string(::getpid())) return "";
    return boot + " " + pids + " " + std::to_string(::geteuid());
}

// The answer is of the type `due`, or a `stop`.
Json ask(Link& link, const Json& question, const char* due, const std::atomic<bool>& cancelled) {
    link.send(write_message(question));
    const double deadline = now() + kHandshakeTimeout;
    Bytes message;
    while (!link.receive(message, now() + kBetweenLooksAtCancel, false))
        if (cancelled || now() > deadline) throw LinkDown("the server did not answer");
    Json answer = read_message(message);
    if (field(answer, "type") != due && field(answer, "type") != "stop")
        throw ProtocolError(std::string("it sent no ") + due);
    return answer;
}

// Without a token, that is all there is to know a server by.
void check_owner(Link& link, const Address& address) {
    if (const std::string who = link.stranger(); !who.empty())
        throw std::runtime_error("the server at " + address.text + " belongs to " + who +
                                 ", so it may not be yours. Give both the same STEPWIRE_TOKEN, or "
                                 "set STEPWIRE_INSECURE=1 if you trust every user of this machine");
}

Welcome read_welcome(const Json& message) {
    const Json& features = field(message, "features");
    const auto has = [&](const char* feature) {
        return std::find(features.begin(), features.end(), feature) != features.end();
    };
    const std::uint64_t limit = as_count(field(message, "max_message_bytes"));
    return {as_bytes(field(message, "run")), has("columns"), has("digest"), has("replay"),
            has("contain_errors"), std::min(limit, kLargestMessage)};
}

}  // namespace

Json introduction(const Settings& settings) {
    Json features = {"same_step", "disabled", "next_step",  "no_autoreset",  "seed",
                     "mask",      "chunk",    "reset_mask", "any_dtype",     "columns",
                     "resume",    "digest",   "contain_errors", "table"};
    if (settings.render_fps) features.push_back("call");
    if (settings.can_replay) features.push_back("replay");
    const std::optional<std::size_t> first_slot = settings.first_slot();
    return {{"type", "join"},
            {"id", Json::binary(random_bytes())},
            {"num_envs", settings.num_envs()},
            {"first_slot", first_slot ? Json(*first_slot) : Json()},
            {"observation_space", settings.observations.describe()},
            {"action_space", settings.actions.describe()},
            {"features", features},
            {"name", valid_utf8(settings.name)},
            {"pid", ::getpid()},
            {"machine", machine()},
            {"render_mode", render_mode(settings)},
            {"metadata", metadata(settings)}};
}

Answer shake_hands(const Address& address, const Settings& settings, Json join,
                   const std::atomic<bool>& cancelled) {
    std::unique_ptr<Link> link = dial(address, settings.keepalive);
    Bytes nonces = random_bytes();
    const Json hello = {
        {"type", "hello"}, {"versions", Json::array({1})}, {"nonce", Json::binary(nonces)}};
    Json answer = ask(*link, hello, "challenge", cancelled);
    if (field(answer, "type") == "challenge") {
        if (settings.token.empty() && !settings.insecure) check_owner(*link, address);
        append(nonces, as_bytes(field(answer, "nonce")));
        join["proof"] = Json::binary(prove(settings.token, "client", nonces));
        answer = ask(*link, join, "welcome", cancelled);
    }
    if (field(answer, "type") == "stop") return {nullptr, {}, std::move(answer)};
    if (!settings.token.empty() &&
        !is_proof(field(answer, "proof"), prove(settings.token, "server", nonces)))
        throw std::runtime_error("the server at " + address.text +
                                 " does not hold this client's token, so it may not be yours. Give "
                                 "both the same STEPWIRE_TOKEN, or unset it for both");
    link->limit = kLargestMessage;
    return {std::move(link), read_welcome(answer), {}};
}

}  // namespace stepwire
