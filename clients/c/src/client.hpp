// A client that has started: requests come from its session, become tasks, and are answered.
#pragma once

#include "replies.hpp"
#include "session.hpp"

namespace stepwire {

// It owns the session, the envs and the writer of replies, and passes work between them.
class Client {
public:
    explicit Client(const Settings& settings)
        : settings_(settings), session_(settings), scheduler_(settings) {}

    // Gives the env that has a task, with STEPWIRE_TASK.
    stepwire_status poll(double timeout, Env*& env);
    void complete(Env& env);
    void leave(const std::string& reason) { session_.leave(reason); }

private:
    void reply_if_complete();

    const Settings& settings_;
    Session session_;
    Scheduler scheduler_;
    std::optional<ReplyWriter> writer_;
    double started_ = 0;  // when the open request came
};

}  // namespace stepwire
