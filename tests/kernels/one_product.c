// Packs one quantized matrix and multiplies by it, with no Python, so that an emulator can run it.
// usage: one_product OUTPUTS INPUTS TOKENS, in a folder with a file for each part and for x. It writes raw floats.
#include <stdio.h>

#include "codec/codec.c"

#define MOST_BYTES (1 << 20)

static void *contents(const char *name) {
    FILE *file = fopen(name, "rb");
    void *data = malloc(MOST_BYTES);
    return file && fread(data, 1, MOST_BYTES, file) ? data : NULL;
}

int main(int count, char **arguments) {
    i64 outputs = atoi(arguments[1]), inputs = atoi(arguments[2]), tokens = atoi(arguments[3]);
    Parts matrix = {contents("codes"), contents("scales"), contents("zeros"), contents("offsets"), contents("steps"),
                    contents("offset_steps"), outputs, inputs};
    const float *x = contents("x");
    void *rounded[tokens], *panel = malloc(codec.panel_bytes(inputs));
    for (i64 token = 0; token < tokens; token++)
        codec.round(x + token * inputs, inputs, rounded[token] = malloc(codec.rounded_bytes(inputs)));
    float y[tokens][outputs];
    vec sums[tokens][2];
    for (i64 first = 0; first < outputs; first += PANEL) {
        codec.pack(&matrix, first, panel);
        codec.multiply(panel, inputs, (const void *const *)rounded, tokens, sums, &(Tuning){.tile_rows = 6});
        for (i64 token = 0; token < tokens; token++)
            for (i64 i = 0; i < MIN(PANEL, outputs - first); i++) y[token][first + i] = sums[token][i % 2][i / 2];
    }
    fwrite(y, sizeof(y), 1, stdout);
}
