#include "client.hpp"

#include <cmath>

namespace stepwire {

stepwire_status Client::poll(double timeout, Env*& env) {
    if ((env = scheduler_.take())) return STEPWIRE_TASK;
    // No request can come while the user holds a task, so then the link gets only a look.
    const double deadline = scheduler_.has_tasks() ? 0 : timeout < 0 ? INFINITY : now() + timeout;
    for (Request request;;) {
        switch (session_.wait(deadline, request)) {
            case Session::Event::Nothing: return STEPWIRE_IDLE;
            case Session::Event::Over: return STEPWIRE_OK;
            case Session::Event::Joined:
                scheduler_.begin_run(session_.welcome());
                writer_.emplace(settings_, session_.welcome(), scheduler_);
                break;
            case Session::Event::Request:
                started_ = now();
                scheduler_.begin(std::move(request));
                reply_if_complete();
                if ((env = scheduler_.take())) return STEPWIRE_TASK;
        }
    }
}

void Client::complete(Env& env) {
    scheduler_.complete(env);
    reply_if_complete();
}

void Client::reply_if_complete() {
    if (scheduler_.has_tasks()) return;
    writer_->write(session_.reply(), now() - started_, session_.link(), session_.table());
    session_.reply_is_ready();
}

}  // namespace stepwire
