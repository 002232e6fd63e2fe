// The C interface: the poll-and-reply form, and the blocking form on top of it.

#include <cmath>

#include "handles.hpp"

using namespace stepwire;

namespace {

constexpr int kUsualFramesPerSecond = 30;

// The handlers decide what the client promises.
void adopt_handlers(stepwire_client& client, const stepwire_handlers& handlers) {
    Settings& settings = client.settings;
    if (client.running)
        throw std::invalid_argument("stepwire_serve needs a client that has not yet been served");
    if (!handlers.reset || !handlers.step)
        throw std::invalid_argument("stepwire_serve needs a `reset` and a `step` handler");
    if (settings.render_fps && !handlers.render)
        throw std::invalid_argument("stepwire_enable_render needs a `render` handler");
    settings.can_replay |= handlers.save || handlers.restore;
    if (settings.can_replay && !(handlers.save && handlers.restore))
        throw std::invalid_argument("replay needs both a `save` and a `restore` handler");
    if (handlers.render && !settings.render_fps) settings.render_fps = kUsualFramesPerSecond;
}

void handle(stepwire_task* task, const stepwire_handlers& handlers, void* user) {
    const stepwire_handler by_kind[] = {handlers.reset, handlers.step, handlers.render,
                                        handlers.save, handlers.restore};
    try {
        not_null(by_kind[task->env->kind], "the task's handler")(task, user);
    } catch (...) {
        stepwire_fail(task, current_error().c_str());
    }
    if (task->env->status == Env::Status::Taken) stepwire_reply(task);
}

}  // namespace

stepwire_status stepwire_poll(stepwire_client* client, double timeout, stepwire_task** task) {
    if (task) *task = nullptr;
    return guarded(client, [&] {
        not_null(task, "stepwire_poll's task");
        if (std::isnan(timeout)) throw std::invalid_argument("stepwire_poll's timeout is NaN");
        if (!client->running) {
            client->tasks.assign(client->settings.num_envs(), {client, nullptr});
            client->running.emplace(client->settings);
        }
        Env* env = nullptr;
        const stepwire_status status = client->running->poll(timeout, env);
        if (env) {
            *task = &client->tasks.at(env->index);
            (*task)->env = env;
        }
        return status;
    });
}

stepwire_status stepwire_reply(stepwire_task* task) {
    return guarded(task ? task->owner : nullptr, [&] {
        if (task->env->status != Env::Status::Taken)
            throw std::invalid_argument("stepwire_reply was called twice for one task");
        task->owner->running->complete(*task->env);
        return STEPWIRE_OK;
    });
}

stepwire_status stepwire_serve(stepwire_client* client, const stepwire_handlers* handlers,
                               void* user) {
    return guarded(client, [&] {
        adopt_handlers(*client, *not_null(handlers, "stepwire_serve's handlers"));
        stepwire_task* task = nullptr;
        stepwire_status status;
        while ((status = stepwire_poll(client, -1, &task)) == STEPWIRE_TASK)
            handle(task, *handlers, user);
        return status;
    });
}
