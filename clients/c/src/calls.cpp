#include "calls.hpp"

namespace stepwire {
namespace {

const std::string& op_of(const Request& call) { return as_text(field(call.header, "op")); }
const std::string& name_of(const Request& call) { return as_text(field(call.header, "name")); }

bool is_attribute(const std::string& name) {
    return name == "render" || name == "render_mode" || name == "metadata";
}

Json value_of(const Request& call, const Settings& settings, const Env& env) {
    const std::string &op = op_of(call), &name = name_of(call);
    if (op == "wrapped") return false;
    if (op == "has") return is_attribute(name);
    if (name == "render_mode") return render_mode(settings);
    if (name == "metadata") return metadata(settings);
    return env.frame.empty() ? Json() : env.frame_type.value(env.frame.data());
}

}  // namespace

Json render_mode(const Settings& settings) {
    return settings.render_fps ? Json("rgb_array") : Json();
}

Json metadata(const Settings& settings) {
    if (!settings.render_fps) return {{"render_modes", Json::array()}};
    return {{"render_modes", Json::array({"rgb_array"})}, {"render_fps", settings.render_fps}};
}

std::optional<Failure> refuse_call(const Request& call) {
    const std::string &op = op_of(call), &name = name_of(call);
    const std::string quoted = "'" + printable(name) + "'";
    if (op == "wrapped") return std::nullopt;
    if (name[0] == '_') return Failure{quoted + " begins with an underscore, so it is private"};
    if (op == "has") return std::nullopt;
    if (op != "get" && op != "call" && op != "get_or_call")
        return Failure{"an env of the C library has no attributes to set; use reset's options"};
    if (!is_attribute(name))
        return Failure{"an env of the C library has no attribute " + quoted, std::nullopt, true};
    if (op == "call" && name != "render") return Failure{quoted + " is not a method"};
    if (!field(call.header, "args").empty() || !field(call.header, "kwargs").empty())
        return Failure{quoted + " takes no arguments"};
    return std::nullopt;
}

bool is_render(const Request& call) {
    return name_of(call) == "render" && (op_of(call) == "call" || op_of(call) == "get_or_call");
}

Json answer_call(const Request& call, const Settings& settings, const std::vector<Env>& envs) {
    Json values = Json::array(), methods = Json::array();
    for (const std::size_t env : call.called) {
        if (op_of(call) == "get" && name_of(call) == "render") methods.push_back(values.size());
        values.push_back(call.quiet ? Json() : value_of(call, settings, envs[env]));
    }
    return {{"type", "returned"},
            {"seq", call.seq},
            {"values", std::move(values)},
            {"methods", methods},
            {"only_read", op_of(call) == "get_or_call" && !is_render(call)}};
}

}  // namespace stepwire
