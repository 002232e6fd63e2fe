#include "scheduler.hpp"

#include <algorithm>

#include "calls.hpp"
#include "values.hpp"

namespace stepwire {

Scheduler::Scheduler(const Settings& settings) : settings_(settings) {
    for (std::size_t index = 0, count = settings.num_envs(); index < count; ++index)
        envs_.emplace_back(index, settings.observations, settings.actions);
}

void Scheduler::begin_run(const Welcome& welcome) {
    welcome_ = welcome;
    for (Env& env : envs_) env.was_reset = false;
}

void Scheduler::begin(Request request) {
    request_ = std::move(request);
    failure_.reset();
    for (Env& env : envs_) env.begin(request_.length);
    if (!request_.unreadable.empty()) failure_ = {request_.unreadable};
    else if (request_.type == Request::Type::Call) begin_call();
    else for (Env& env : envs_) begin_env(env);
}

void Scheduler::begin_env(Env& env) {
    const std::uint8_t op = request_.ops[env.index];
    if (op == kSkip || failure_) return;
    env.seed = read_seed(request_.entry("seeds", env.index));
    if (request_.type == Request::Type::Reset) {
        env.options = &request_.entry("options", env.index);
        const Json& state = request_.entry("generators", env.index);
        if (state.is_null()) return begin_reset(env);
        if (!state.is_binary() || !settings_.can_replay)
            return fail(env, "its saved state came from another kind of client");
        env.state = as_bytes(state);
        env.state_read = 0;
        offer(env, STEPWIRE_RESTORE);
    } else if (op == kReset) {
        begin_reset(env);
    } else if (env.was_reset) {
        continue_steps(env);
    } else {
        fail(env, "it must be reset before it is stepped");
    }
}

void Scheduler::begin_call() {
    failure_ = refuse_call(request_);
    if (failure_ || !is_render(request_)) return;
    // A replay may repeat a call before any reset, when there is nothing to draw.
    for (const std::size_t index : request_.called)
        if (envs_[index].was_reset && envs_[index].status == Env::Status::Idle)
            offer(envs_[index], STEPWIRE_RENDER);
}

void Scheduler::offer(Env& env, stepwire_kind kind) {
    if (failure_) return;
    env.status = Env::Status::Offered;
    env.kind = kind;
    env.error.reset();
    if (kind == STEPWIRE_RESET || kind == STEPWIRE_STEP) env.info.clear();
    if (kind == STEPWIRE_SAVE) env.state.clear();
    ++open_tasks_;
    first_offered_ = std::min(first_offered_, env.index);
}

Env* Scheduler::take() {
    for (; first_offered_ < envs_.size(); ++first_offered_) {
        Env& env = envs_[first_offered_];
        if (env.status != Env::Status::Offered) continue;
        env.status = Env::Status::Taken;
        return &env;
    }
    return nullptr;
}

void Scheduler::complete(Env& env) {
    env.status = Env::Status::Idle;
    --open_tasks_;
    if (env.kind == STEPWIRE_RESTORE && !env.error && env.state_read < env.state.size())
        env.error = "restore read " + std::to_string(env.state_read) + " of the " +
                    std::to_string(env.state.size()) + " bytes that were saved";
    if (env.error) {
        if (env.kind != STEPWIRE_STEP || !welcome_.contain_errors) return fail(env, *env.error);
        contain(env, *env.error);
    }
    switch (env.kind) {
        case STEPWIRE_RESTORE: return begin_reset(env);
        case STEPWIRE_SAVE: env.has_saved = true; return offer(env, STEPWIRE_RESET);
        case STEPWIRE_RESET: return end_reset(env);
        case STEPWIRE_STEP: end_step(env); return continue_steps(env);
        case STEPWIRE_RENDER: return;
    }
}

void Scheduler::begin_reset(Env& env) {
    offer(env, welcome_.replay && settings_.can_replay ? STEPWIRE_SAVE : STEPWIRE_RESET);
}

void Scheduler::end_reset(Env& env) {
    env.was_reset = true;
    env.has_ended = false;
    env.contained_error.reset();
    if (welcome_.contain_errors) env.good_observation = env.observation;
}

// Offers the next sub-step. After the last, it resets the env if the request says so.
void Scheduler::continue_steps(Env& env) {
    while (env.steps_done < request_.length) {
        if (welcome_.digest) env.digest_action(request_, settings_.actions);
        if (!env.contained_error) {
            try {
                env.load_action(request_, settings_.actions);
                return offer(env, STEPWIRE_STEP);
            } catch (const std::invalid_argument& error) {
                if (!welcome_.contain_errors) return fail(env, error.what());
                contain(env, error.what());
            }
        }
        end_step(env);
    }
    int happened = kAlways;
    for (const Outcome& outcome : env.outcomes)
        happened |= outcome.terminated * kIfTerminated | outcome.truncated * kIfTruncated;
    if (request_.reset_if[env.index] & happened) {
        env.keep_final(welcome_.digest);
        begin_reset(env);
    }
}

void Scheduler::end_step(Env& env) {
    Outcome& outcome = env.outcomes[env.steps_done++];
    if (env.contained_error) {
        outcome = {0, false, true};
        env.info.clear();
        env.info.set_bool("client_lost", true);
        env.info.set_text("env_error", *env.contained_error);
    } else if (welcome_.contain_errors) {
        env.good_observation = env.observation;
    }
    env.has_ended |= outcome.terminated || outcome.truncated;
}

void Scheduler::contain(Env& env, const std::string& error) {
    env.contained_error = error;
    if (!env.has_ended) env.cut_by = error;
    env.observation = env.good_observation;  // the env may have half written over it
}

// Tasks that were taken are waited for, and no other is started.
void Scheduler::fail(const Env& env, const std::string& error) {
    if (!failure_ || env.index < failure_->env) failure_ = {error, env.index};
    for (Env& each : envs_) {
        if (each.status != Env::Status::Offered) continue;
        each.status = Env::Status::Idle;
        --open_tasks_;
    }
}

}  // namespace stepwire
