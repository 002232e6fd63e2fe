/* NearFree("17 floats") of envs.py, for the C library. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <stepwire.h>

static const float observation[17] = {1};

static void reset(stepwire_task* task, void* steps) {
    ((int*)steps)[stepwire_env(task)] = 0;
    memcpy(stepwire_observation(task, NULL), observation, sizeof observation);
}

static void step(stepwire_task* task, void* steps) {
    stepwire_outcome(task, 1, 0, ++((int*)steps)[stepwire_env(task)] == 1000);
    memcpy(stepwire_observation(task, NULL), observation, sizeof observation);
}

int main(void) {
    stepwire_client* client = stepwire_create();
    stepwire_box(client, STEPWIRE_OBSERVATION, NULL, STEPWIRE_FLOAT32, 1, (int[]){17}, -INFINITY,
                 INFINITY);
    stepwire_box(client, STEPWIRE_ACTION, NULL, STEPWIRE_FLOAT32, 1, (int[]){6}, -1, 1);
    int* steps = calloc(stepwire_num_envs(client), sizeof(int));
    const stepwire_handlers handlers = {.reset = reset, .step = step};
    const int status = stepwire_serve(client, &handlers, steps);
    stepwire_destroy(client);
    free(steps);
    return status;
}
