// The C interface: what the user reads and writes inside a task.

#include "handles.hpp"
#include "values.hpp"

using namespace stepwire;

namespace {

constexpr std::size_t kLongestError = 16 << 10;
constexpr const char* kKindNames[] = {"reset", "step", "render", "save", "restore"};

// Sets of kinds.
constexpr int kInReset = 1 << STEPWIRE_RESET, kInStep = 1 << STEPWIRE_STEP;
constexpr int kInRender = 1 << STEPWIRE_RENDER, kInSave = 1 << STEPWIRE_SAVE;
constexpr int kInRestore = 1 << STEPWIRE_RESTORE;

// Fails the task with the exception that is being handled. That is logged at once, since the caller
// may well crash on the NULL that it gets.
void fail_call(stepwire_task* task, const char* function) noexcept {
    guarded(task->owner, [&] {
        const std::string message = function + (": " + current_error());
        if (task->env->status != Env::Status::Taken) throw std::invalid_argument(message);
        task->owner->settings.log(message);
        stepwire_fail(task, message.c_str());
        return STEPWIRE_OK;
    });
}

// Gives what `work` makes of the task's env. If that throws or the task is not of the `kinds`, the
// result is NULL or 0.
template <class Work>
auto in_task(stepwire_task* task, const char* function, int kinds, const Work& work) noexcept {
    using Result = decltype(work(*task->env));
    if (!task) return Result();
    try {
        Env& env = *task->env;
        if (env.status != Env::Status::Taken) throw std::invalid_argument("the task has ended");
        if (!(kinds >> env.kind & 1))
            throw std::invalid_argument(std::string("it is not for a ") + kKindNames[env.kind]);
        return work(env);
    } catch (...) {
        fail_call(task, function);
        return Result();
    }
}

const Json& option(const Env& env, const char* key) {
    static const Json none;
    return dict_entry(env.options ? *env.options : none, not_null(key, "the key"));
}

}  // namespace

stepwire_kind stepwire_task_kind(const stepwire_task* task) {
    return task ? task->env->kind : STEPWIRE_RESET;
}

int stepwire_env(const stepwire_task* task) { return task ? int(task->env->index) : 0; }

void stepwire_fail(stepwire_task* task, const char* message) {
    guarded(task ? task->owner : nullptr, [&] {
        if (task->env->status != Env::Status::Taken)
            throw std::invalid_argument("stepwire_fail: the task has ended");
        if (!message) message = "the env failed";
        if (!task->env->error) task->env->error.emplace(message, strnlen(message, kLongestError));
        return STEPWIRE_OK;
    });
}

int stepwire_seed(stepwire_task* task, uint64_t* seed) {
    return in_task(task, __func__, kInReset, [&](Env& env) {
        if (env.seed) *not_null(seed, "the seed") = *env.seed;
        return int(env.seed.has_value());
    });
}

int stepwire_option_numbers(stepwire_task* task, const char* key, double* numbers, int capacity) {
    return in_task(task, __func__, kInReset, [&](Env& env) {
        const Json& value = option(env, key);
        std::vector<double> found;
        if (!value.is_null() && !collect_numbers(value, found))
            throw std::invalid_argument("the option '" + std::string(key) + "' is not numbers");
        if (capacity > 0)
            std::copy_n(found.begin(), std::min(found.size(), std::size_t(capacity)),
                        not_null(numbers, "the numbers"));
        return int(found.size());
    });
}

const char* stepwire_option_text(stepwire_task* task, const char* key) {
    return in_task(task, __func__, kInReset, [&](Env& env) -> const char* {
        const Json& value = option(env, key);
        if (value.is_null()) return nullptr;
        if (!value.is_string())
            throw std::invalid_argument("the option '" + std::string(key) + "' is not text");
        return as_text(value).c_str();
    });
}

const void* stepwire_action(stepwire_task* task, const char* key) {
    return in_task(task, __func__, kInStep, [&](Env& env) {
        return env.action[task->owner->settings.actions.index_of(key)].data();
    });
}

void stepwire_outcome(stepwire_task* task, double reward, int terminated, int truncated) {
    in_task(task, __func__, kInStep, [&](Env& env) {
        env.outcomes[env.steps_done] = {reward, terminated != 0, truncated != 0};
    });
}

void* stepwire_observation(stepwire_task* task, const char* key) {
    return in_task(task, __func__, kInReset | kInStep, [&](Env& env) {
        return env.observation[task->owner->settings.observations.index_of(key)].data();
    });
}

void stepwire_info_bool(stepwire_task* task, const char* key, int value) {
    in_task(task, __func__, kInReset | kInStep, [&](Env& env) { env.info.set_bool(key, value); });
}

void stepwire_info_int(stepwire_task* task, const char* key, int64_t value) {
    in_task(task, __func__, kInReset | kInStep, [&](Env& env) { env.info.set_int(key, value); });
}

void stepwire_info_float(stepwire_task* task, const char* key, double value) {
    in_task(task, __func__, kInReset | kInStep, [&](Env& env) { env.info.set_float(key, value); });
}

void stepwire_info_text(stepwire_task* task, const char* key, const char* value) {
    in_task(task, __func__, kInReset | kInStep,
            [&](Env& env) { env.info.set_text(key, not_null(value, "the text")); });
}

void stepwire_info_array(stepwire_task* task, const char* key, stepwire_dtype dtype, int ndim,
                         const int* shape, const void* data) {
    in_task(task, __func__, kInReset | kInStep,
            [&](Env& env) { env.info.set_array(key, {Dtype::of(dtype), ndim, shape}, data); });
}

uint8_t* stepwire_frame(stepwire_task* task, int height, int width) {
    return in_task(task, __func__, kInRender, [&](Env& env) {
        if (height < 1 || width < 1) throw std::invalid_argument("a frame must have a pixel");
        const int shape[] = {height, width, 3};
        env.frame_type = {Dtype::of(STEPWIRE_UINT8), 3, shape};
        env.frame.assign(env.frame_type.bytes(), 0);
        return env.frame.data();
    });
}

void stepwire_save(stepwire_task* task, const void* data, size_t size) {
    in_task(task, __func__, kInSave, [&](Env& env) {
        if (size) append(env.state, not_null(data, "the data"), size);
    });
}

size_t stepwire_saved_size(stepwire_task* task) {
    return in_task(task, __func__, kInRestore,
                   [](Env& env) { return env.state.size() - env.state_read; });
}

int stepwire_saved(stepwire_task* task, void* data, size_t size) {
    return in_task(task, __func__, kInRestore, [&](Env& env) {
        if (size > env.state.size() - env.state_read)
            throw std::invalid_argument("only " + std::to_string(env.state.size()) +
                                        " bytes were saved; was that by another program?");
        if (size) std::memcpy(not_null(data, "the data"), &env.state[env.state_read], size);
        env.state_read += size;
        return 1;
    });
}
