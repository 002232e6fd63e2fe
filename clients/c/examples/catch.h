/* The simulator: move a paddle under a falling ball. It knows nothing of stepwire. */
#include <stdint.h>

enum { CATCH_CELLS = 8, CATCH_CELL_PIXELS = 5, CATCH_PIXELS = CATCH_CELLS * CATCH_CELL_PIXELS };

typedef struct {
    uint64_t generator;
    int ball_row, ball_column, paddle;
} Catch;

static int catch_random_column(Catch* game) {
    game->generator = game->generator * 6364136223846793005u + 1442695040888963407u;
    return (int)(game->generator >> 40) % CATCH_CELLS;
}

static void catch_start(Catch* game) {
    game->ball_row = 0;
    game->ball_column = catch_random_column(game);
    game->paddle = catch_random_column(game);
}

/* `move` is -1, 0 or 1. Returns whether the ball has landed. */
static int catch_advance(Catch* game, int move) {
    if (game->paddle + move >= 0 && game->paddle + move < CATCH_CELLS) game->paddle += move;
    return ++game->ball_row >= CATCH_CELLS - 1;
}

/* Draws CATCH_PIXELS x CATCH_PIXELS x 3 bytes: a red ball and a green paddle. */
static void catch_draw(const Catch* game, uint8_t* rgb) {
    for (int y = 0; y < CATCH_PIXELS; ++y) {
        for (int x = 0; x < CATCH_PIXELS; ++x, rgb += 3) {
            const int row = y / CATCH_CELL_PIXELS, column = x / CATCH_CELL_PIXELS;
            rgb[0] = row == game->ball_row && column == game->ball_column ? 255 : 0;
            rgb[1] = row == CATCH_CELLS - 1 && column == game->paddle ? 255 : 0;
            rgb[2] = 0;
        }
    }
}
