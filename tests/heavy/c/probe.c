/* An env that uses all of the C library. tests/helpers/probe.py is the same env in Python.
 *
 *     probe serve|poll [CAMERA_SIDE]
 *
 * With `poll` it is an engine: each frame takes every task there is, and ends them last to first. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <stepwire.h>

typedef struct {
    uint64_t generator;
    int64_t episodes, steps, fail_at;
    float joints[3];
    char label[32];
} Probe;

static int side = 4;

static int draw(Probe* env, int below) {
    env->generator = env->generator * 6364136223846793005u + 1442695040888963407u;
    return (int)(env->generator >> 40) % below;
}

static void observe(stepwire_task* task, Probe* env) {
    memcpy(stepwire_observation(task, "arm/joints"), env->joints, sizeof env->joints);
    *(int64_t*)stepwire_observation(task, "arm/grip") = draw(env, 4);
    uint8_t* camera = stepwire_observation(task, "camera");
    memset(camera, draw(env, 256), (size_t)side * side * 3);
    camera[1] = (uint8_t)env->episodes;
    int8_t* switches = stepwire_observation(task, "switches");
    int64_t* dials = stepwire_observation(task, "dials");
    for (int at = 0; at < 2; ++at) {
        switches[at] = (int8_t)draw(env, 2);
        dials[at] = draw(env, 3 + at);
    }
}

static void misuse(stepwire_task* task, const char* how) {
    if (!strcmp(how, "unknown key")) stepwire_observation(task, "arm");
    if (!strcmp(how, "wrong task")) stepwire_action(task, "push");
    if (!strcmp(how, "bad shape")) stepwire_info_array(task, "x", STEPWIRE_INT8, 1, (int[]){-1}, "");
    if (!strcmp(how, "bad text")) stepwire_fail(task, "caf\xe9");
}

static void reset(stepwire_task* task, void* envs) {
    Probe* env = (Probe*)envs + stepwire_env(task);
    if (stepwire_seed(task, &env->generator)) env->episodes = 0;
    double start[3] = {0, 0, draw(env, 1000)}, fail_at = -1;
    const int given = stepwire_option_numbers(task, "start", start, 3);
    stepwire_option_numbers(task, "fail_at", &fail_at, 1);
    const char* label = stepwire_option_text(task, "label");
    snprintf(env->label, sizeof env->label, "%s", label ? label : "");
    misuse(task, env->label);
    for (int at = 0; at < 3; ++at) env->joints[at] = (float)start[at];
    env->fail_at = (int64_t)fail_at;
    env->steps = 0;
    stepwire_info_int(task, "episodes", ++env->episodes);
    if (given) stepwire_info_int(task, "given", given);
    observe(task, env);
}

static void step(stepwire_task* task, void* envs) {
    Probe* env = (Probe*)envs + stepwire_env(task);
    const float* push = stepwire_action(task, "push");
    const int64_t gear = *(const int64_t*)stepwire_action(task, "gear");
    env->joints[0] += push[0];
    env->joints[1] += push[1];
    observe(task, env);
    if (++env->steps == env->fail_at) {
        stepwire_info_int(task, "forgotten", 1);
        stepwire_fail(task, "RuntimeError: the arm broke");
        return;
    }
    stepwire_outcome(task, (double)push[0] + (double)gear, draw(env, 9) == 0, env->steps >= 7);
    char key[32];
    const int which = draw(env, 6);
    if (which == 0) return;
    stepwire_info_float(task, "x", 0);
    stepwire_info_bool(task, "geared", (int)gear);
    stepwire_info_float(task, "x", env->joints[0] * 0.1);
    if (which == 1) stepwire_info_text(task, "label", env->label);
    if (which == 2) stepwire_info_array(task, "push", STEPWIRE_FLOAT32, 2, (int[]){1, 2}, push);
    if (which < 3) return;
    snprintf(key, sizeof key, "key %d", draw(env, 2000)); /* more shapes than a client may have */
    stepwire_info_int(task, key, -env->steps);
}

static void render(stepwire_task* task, void* envs) {
    Probe* env = (Probe*)envs + stepwire_env(task);
    stepwire_frame(task, 2, side)[4] = (uint8_t)(env->generator >> 56);
}

static void save(stepwire_task* task, void* envs) {
    Probe* env = (Probe*)envs + stepwire_env(task);
    stepwire_save(task, &env->generator, sizeof env->generator);
    stepwire_save(task, &env->episodes, sizeof env->episodes);
}

static void restore(stepwire_task* task, void* envs) {
    Probe* env = (Probe*)envs + stepwire_env(task);
    stepwire_saved(task, &env->generator, sizeof env->generator);
    stepwire_saved(task, &env->episodes, sizeof env->episodes);
    if (getenv("PROBE_FORGETS")) env->episodes = 0;
}

static int run_engine(stepwire_client* client, Probe* envs) {
    const stepwire_handler by_kind[] = {reset, step, render, save, restore};
    stepwire_task** held = calloc(stepwire_num_envs(client) + 1, sizeof *held);
    stepwire_enable_render(client, 30);
    stepwire_enable_replay(client);
    stepwire_status status;
    int most_held = 0;
    do {
        int count = 0;
        while ((status = stepwire_poll(client, 0.01, &held[count])) == STEPWIRE_TASK) ++count;
        if (count > most_held) most_held = count;
        while (count--) {
            by_kind[stepwire_task_kind(held[count])](held[count], envs);
            stepwire_reply(held[count]);
        }
    } while (status == STEPWIRE_IDLE);
    printf("held %d tasks at once\n", most_held);
    free(held);
    return status;
}

int main(int argc, char** argv) {
    if (argc > 2) side = atoi(argv[2]);
    stepwire_client* client = stepwire_create();
    const char* keepalive = getenv("PROBE_KEEPALIVE");
    if (keepalive) stepwire_set_keepalive(client, atof(keepalive));
    /* The second entry of "arm" comes after "camera", so this is not the leaves' order. */
    stepwire_box(client, STEPWIRE_OBSERVATION, "arm/joints", STEPWIRE_FLOAT32, 1, (int[]){3},
                 -INFINITY, INFINITY);
    stepwire_image(client, "camera", side, side, 3);
    stepwire_discrete(client, STEPWIRE_OBSERVATION, "arm/grip", 4);
    stepwire_multi_binary(client, STEPWIRE_OBSERVATION, "switches", 2);
    stepwire_multi_discrete(client, STEPWIRE_OBSERVATION, "dials", 2, (int[]){3, 4});
    stepwire_box_with_bounds(client, STEPWIRE_ACTION, "push", STEPWIRE_FLOAT32, 1, (int[]){2},
                             (double[]){-1, -2}, (double[]){1, 2});
    stepwire_discrete(client, STEPWIRE_ACTION, "gear", 3);

    Probe* envs = calloc(stepwire_num_envs(client), sizeof(Probe));
    const stepwire_handlers handlers = {reset, step, render, save, restore};
    const int status =
        strcmp(argv[1], "poll") ? (int)stepwire_serve(client, &handlers, envs) : run_engine(client, envs);
    stepwire_destroy(client);
    free(envs);
    return status;
}
