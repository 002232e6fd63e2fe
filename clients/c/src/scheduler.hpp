// Turns a request into tasks for the envs. It does no I/O, and calls no code of the user's.
#pragma once

#include "env.hpp"
#include "settings.hpp"
#include "welcome.hpp"

namespace stepwire {

struct Failure {
    std::string message;
    std::optional<std::size_t> env = std::nullopt;
    bool missing_attribute = false;
};

// It owns the envs and the open request. An env has one task at a time, and the end of one decides
// its next: a step may be followed by another sub-step, or by a save and a reset.
class Scheduler {
public:
    explicit Scheduler(const Settings& settings);

    void begin_run(const Welcome& welcome);
    void begin(Request request);
    // The lowest env's task, so that envs which are run one by one go in an in-process run's order.
    Env* take();
    void complete(Env& env);
    bool has_tasks() const { return open_tasks_ > 0; }

    const Request& request() const { return request_; }
    const std::vector<Env>& envs() const { return envs_; }
    const std::optional<Failure>& failure() const { return failure_; }

private:
    void begin_env(Env& env);
    void begin_call();
    void offer(Env& env, stepwire_kind kind);
    void begin_reset(Env& env);
    void end_reset(Env& env);
    void continue_steps(Env& env);
    void end_step(Env& env);
    void contain(Env& env, const std::string& error);
    void fail(const Env& env, const std::string& error);

    const Settings& settings_;
    Welcome welcome_;
    Request request_;
    std::vector<Env> envs_;
    std::optional<Failure> failure_;
    std::size_t open_tasks_ = 0;
    std::size_t first_offered_ = 0;  // no env before it has a task on offer
};

}  // namespace stepwire
