// The trainer's calls. An env has the method `render`, and `render_mode` and `metadata` to read.
#pragma once

#include "scheduler.hpp"

namespace stepwire {

Json render_mode(const Settings& settings);
Json metadata(const Settings& settings);

std::optional<Failure> refuse_call(const Request& call);
// Whether the envs must draw before it can be answered.
bool is_render(const Request& call);
// The `returned` message for a call that was not refused.
Json answer_call(const Request& call, const Settings& settings, const std::vector<Env>& envs);

}  // namespace stepwire
