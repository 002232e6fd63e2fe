/* Serves the game in catch.h, which the trainer sees through a camera. */
#include <stdlib.h>
#include <stepwire.h>

#include "catch.h"

static Catch* game_of(stepwire_task* task, void* games) {
    return (Catch*)games + stepwire_env(task);
}

static void observe(stepwire_task* task, const Catch* game) {
    catch_draw(game, stepwire_observation(task, "camera"));
    *(int64_t*)stepwire_observation(task, "paddle") = game->paddle;
}

static void reset(stepwire_task* task, void* games) {
    Catch* game = game_of(task, games);
    stepwire_seed(task, &game->generator);
    catch_start(game);
    observe(task, game);
}

static void step(stepwire_task* task, void* games) {
    Catch* game = game_of(task, games);
    const int64_t* action = stepwire_action(task, NULL);
    const int landed = catch_advance(game, (int)*action - 1);
    const int caught = landed && game->paddle == game->ball_column;
    stepwire_outcome(task, caught, landed, 0);
    if (landed) stepwire_info_bool(task, "is_success", caught);
    observe(task, game);
}

static void render(stepwire_task* task, void* games) {
    catch_draw(game_of(task, games), stepwire_frame(task, CATCH_PIXELS, CATCH_PIXELS));
}

static void save(stepwire_task* task, void* games) {
    stepwire_save(task, &game_of(task, games)->generator, sizeof(uint64_t));
}

static void restore(stepwire_task* task, void* games) {
    stepwire_saved(task, &game_of(task, games)->generator, sizeof(uint64_t));
}

int main(void) {
    stepwire_client* client = stepwire_create();
    stepwire_image(client, "camera", CATCH_PIXELS, CATCH_PIXELS, 3);
    stepwire_discrete(client, STEPWIRE_OBSERVATION, "paddle", CATCH_CELLS);
    stepwire_discrete(client, STEPWIRE_ACTION, NULL, 3);
    Catch* games = calloc(stepwire_num_envs(client), sizeof(Catch));
    for (int env = 0; env < stepwire_num_envs(client); ++env) games[env].generator = env;
    const stepwire_handlers handlers = {reset, step, render, save, restore};
    const int status = stepwire_serve(client, &handlers, games);
    stepwire_destroy(client);
    free(games);
    return status;
}
