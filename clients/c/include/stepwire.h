/* Serves a simulator's envs to a stepwire trainer. docs/envs/c-library.md is the manual.
 *
 * Make a client, declare its spaces, and call stepwire_serve, or call stepwire_poll from a loop of
 * your own. Use a client and its tasks from one thread at a time. Text is UTF-8, and is copied.
 * No function throws, and a dropped link raises no SIGPIPE.
 *
 * A client keeps its first error, logs it, and returns STEPWIRE_ERROR from then on. So it is enough
 * to check the result of stepwire_serve or stepwire_poll. */
#ifndef STEPWIRE_H
#define STEPWIRE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct stepwire_client stepwire_client;
/* One thing for one env to do. It belongs to the client, and is yours until you reply to it. */
typedef struct stepwire_task stepwire_task;

typedef enum stepwire_status {
    STEPWIRE_OK = 0,    /* from stepwire_serve and stepwire_poll: the run is over */
    STEPWIRE_ERROR = 1, /* stepwire_error says what happened */
    STEPWIRE_IDLE = 2,  /* from stepwire_poll: there is no task yet */
    STEPWIRE_TASK = 3   /* from stepwire_poll: there is a task */
} stepwire_status;

typedef enum stepwire_role { STEPWIRE_OBSERVATION = 0, STEPWIRE_ACTION = 1 } stepwire_role;

typedef enum stepwire_dtype {
    STEPWIRE_FLOAT32 = 0,
    STEPWIRE_FLOAT64 = 1,
    STEPWIRE_INT8 = 2,
    STEPWIRE_INT16 = 3,
    STEPWIRE_INT32 = 4,
    STEPWIRE_INT64 = 5,
    STEPWIRE_UINT8 = 6,
    STEPWIRE_UINT16 = 7,
    STEPWIRE_UINT32 = 8,
    STEPWIRE_UINT64 = 9,
    STEPWIRE_BOOL = 10 /* one byte, 0 or 1 */
} stepwire_dtype;

typedef enum stepwire_kind {
    STEPWIRE_RESET = 0,  /* take stepwire_seed, start an episode, and write the observation */
    STEPWIRE_STEP = 1,   /* take the action, write the observation, and call stepwire_outcome */
    STEPWIRE_RENDER = 2, /* draw into stepwire_frame */
    STEPWIRE_SAVE = 3,   /* give stepwire_save the generator, and all else that outlives a reset */
    STEPWIRE_RESTORE = 4 /* take that back with stepwire_saved; a reset follows */
} stepwire_kind;

/* ---- The client ---- */

/* NULL if there is no memory, which every other function takes as an error. */
stepwire_client* stepwire_create(void);
/* If the run is not over, this tells the trainer that the client has left. It waits for an attempt
 * to connect that is under way, which a silent peer can draw out to 20 s. */
void stepwire_destroy(stepwire_client* client);
/* The client's first error, or "". It lives as long as the client. */
const char* stepwire_error(const stepwire_client* client);

/* ---- Settings, before the first stepwire_serve or stepwire_poll ---- */

/* ws://HOST:PORT or shm://NAME. The default is STEPWIRE_CONNECT, or ws://127.0.0.1:8800. */
stepwire_status stepwire_set_address(stepwire_client* client, const char* address);
/* The default is STEPWIRE_TOKEN. An empty token is no token. */
stepwire_status stepwire_set_token(stepwire_client* client, const char* token);
/* On Linux, a client with no token refuses a trainer that another user runs on its machine, unless
 * that is root or `insecure` is not 0. The default is whether STEPWIRE_INSECURE is 1. */
stepwire_status stepwire_set_insecure(stepwire_client* client, int insecure);
/* From 1 to 1,048,576. The default is STEPWIRE_NUM_ENVS, or 1. */
stepwire_status stepwire_set_num_envs(stepwire_client* client, int num_envs);
/* Env 0's place in the batch. The default is STEPWIRE_FIRST_SLOT, or the first free place. */
stepwire_status stepwire_set_first_slot(stepwire_client* client, int first_slot);
/* What the trainer's messages call this client. The default is the host's name. */
stepwire_status stepwire_set_name(stepwire_client* client, const char* name);
/* Seconds to wait for the trainer at first, and after a dropped link. A negative number is no
 * limit. The defaults are no limit and 120. */
stepwire_status stepwire_set_timeouts(stepwire_client* client, double connect, double reconnect);
/* Seconds between pings on ws://, from 0.02 to 3600. After five without an answer, the link counts
 * as dropped. The default is 4. */
stepwire_status stepwire_set_keepalive(stepwire_client* client, double seconds);
/* Where the client's few messages go, in place of stderr. NULL drops them. */
stepwire_status stepwire_set_log(stepwire_client* client, void (*log)(const char* line, void* user),
                                 void* user);
/* Promises to do STEPWIRE_RENDER tasks. A `render` handler implies it, with 30 frames a second. */
stepwire_status stepwire_enable_render(stepwire_client* client, int frames_per_second);
/* Promises to do STEPWIRE_SAVE and STEPWIRE_RESTORE tasks, which replay and checkpoints need.
 * `save` and `restore` handlers imply it. */
stepwire_status stepwire_enable_replay(stepwire_client* client);
/* How many envs to make. It is 0 after an error. */
int stepwire_num_envs(stepwire_client* client);

/* ---- Spaces, also before the first stepwire_serve or stepwire_poll ----
 *
 * With a NULL key, a call declares the whole space. With keys, each call adds an entry to a Dict,
 * and a key such as "arm/joints" nests one Dict in another. */

/* A Box of `ndim` axes. A bound may be INFINITY, which for integers is the dtype's limit. */
stepwire_status stepwire_box(stepwire_client* client, stepwire_role role, const char* key,
                             stepwire_dtype dtype, int ndim, const int* shape, double low,
                             double high);
/* The same, with a bound for each element. */
stepwire_status stepwire_box_with_bounds(stepwire_client* client, stepwire_role role,
                                         const char* key, stepwire_dtype dtype, int ndim,
                                         const int* shape, const double* low, const double* high);
/* An observation that is a Box of uint8_t from 0 to 255. */
stepwire_status stepwire_image(stepwire_client* client, const char* key, int height, int width,
                               int channels);
/* One int64_t from 0 to n - 1. */
stepwire_status stepwire_discrete(stepwire_client* client, stepwire_role role, const char* key,
                                  int n);
/* `count` of int64_t, each from 0 to its n - 1. */
stepwire_status stepwire_multi_discrete(stepwire_client* client, stepwire_role role,
                                        const char* key, int count, const int* n);
/* `count` of int8_t, each 0 or 1. */
stepwire_status stepwire_multi_binary(stepwire_client* client, stepwire_role role, const char* key,
                                      int count);

/* ---- Serving ---- */

/* It does one task. A C++ exception that leaves it counts as stepwire_fail. */
typedef void (*stepwire_handler)(stepwire_task* task, void* user);

typedef struct stepwire_handlers {
    stepwire_handler reset, step;
    stepwire_handler render;        /* optional */
    stepwire_handler save, restore; /* optional: both or neither */
} stepwire_handlers;

/* Connects, and calls the handlers until the run is over. The result suits an exit status. */
stepwire_status stepwire_serve(stepwire_client* client, const stepwire_handlers* handlers,
                               void* user);

/* Waits up to `timeout` seconds for a task, or without a limit if that is negative. You may hold a
 * task of every env at once, and reply in any order. While you hold one, this does not wait.
 * Only a message that has begun to travel can keep it past its timeout. */
stepwire_status stepwire_poll(stepwire_client* client, double timeout, stepwire_task** task);
/* Ends a task that came from stepwire_poll. The reply to the last one goes to the trainer. */
stepwire_status stepwire_reply(stepwire_task* task);

/* ---- Inside a task ----
 *
 * A call that does not fit the task, such as one with an unknown key, is logged and counts as
 * stepwire_fail. It returns NULL or 0. Pointers are good until the task ends. */

stepwire_kind stepwire_task_kind(const stepwire_task* task);
/* Which env, from 0. */
int stepwire_env(const stepwire_task* task);
/* The env has an error. The trainer raises it, or ends the episode if on_env_error says so. */
void stepwire_fail(stepwire_task* task, const char* message);

/* In a reset: 1 if there is a seed, which is then written. Otherwise go on with the generator. */
int stepwire_seed(stepwire_task* task, uint64_t* seed);
/* In a reset: writes up to `capacity` numbers of an option that is a number, a list or an array.
 * Returns how many it has, which is 0 if the trainer did not give it. */
int stepwire_option_numbers(stepwire_task* task, const char* key, double* numbers, int capacity);
/* In a reset: an option that is text, or NULL if the trainer did not give it. */
const char* stepwire_option_text(stepwire_task* task, const char* key);

/* In a step: the action, in the declared dtype. A discrete one is within its range. A Box is not
 * clipped. */
const void* stepwire_action(stepwire_task* task, const char* key);
/* In a step: its reward and flags. Without this call they are 0. */
void stepwire_outcome(stepwire_task* task, double reward, int terminated, int truncated);

/* In a reset or a step: where to write the observation, in the declared dtype and in C order. */
void* stepwire_observation(stepwire_task* task, const char* key);
/* In a reset or a step: an entry of the info. */
void stepwire_info_bool(stepwire_task* task, const char* key, int value);
void stepwire_info_int(stepwire_task* task, const char* key, int64_t value);
void stepwire_info_float(stepwire_task* task, const char* key, double value);
void stepwire_info_text(stepwire_task* task, const char* key, const char* value);
void stepwire_info_array(stepwire_task* task, const char* key, stepwire_dtype dtype, int ndim,
                         const int* shape, const void* data);

/* In a render: where to draw height x width x 3 bytes of RGB. They start black. An env that has
 * not been reset yet gets no render task, and renders as None. */
uint8_t* stepwire_frame(stepwire_task* task, int height, int width);
/* In a save: adds bytes to the saved state. An env with nothing to save need not call it. A save
 * comes just before each reset. */
void stepwire_save(stepwire_task* task, const void* data, size_t size);
/* In a restore: how many of the saved bytes are yet to be read. */
size_t stepwire_saved_size(stepwire_task* task);
/* In a restore: copies the next `size` saved bytes and returns 1. All of them must be read. */
int stepwire_saved(stepwire_task* task, void* data, size_t size);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
