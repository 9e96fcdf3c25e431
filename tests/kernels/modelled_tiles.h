// AMX's instructions in plain C++, as Intel's manual defines them, in place of tiles.h on CPUs that lack them.
#define TUNECLI_TILES_H
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static thread_local bool tiles_are_set;
static thread_local union {
    float floats[16][16];
    uint16_t halves[16][32];
} registers[8];

struct Tiles {
    Tiles() { tiles_are_set = true; }
    ~Tiles() { tiles_are_set = false; }
};

template <int TILE> auto& tile() {
    if (!tiles_are_set) abort();
    return registers[TILE];
}

static float widened(uint16_t half) {
    union {
        uint32_t bits;
        float value;
    } number{uint32_t(half) << 16};
    return number.value;
}

template <int TILE> void zero_tile() { tile<TILE>() = {}; }

template <int TILE> void load_tile(const void* from, int64_t stride) {
    for (int row = 0; row < 16; row++) memcpy(tile<TILE>().floats[row], (const char*)from + row * stride, 64);
}

template <int TILE> void store_tile(void* to, int64_t stride) {
    for (int row = 0; row < 16; row++) memcpy((char*)to + row * stride, tile<TILE>().floats[row], 64);
}

template <int SUM, int LEFT, int RIGHT> void add_tile_product() {
    auto &sum = tile<SUM>(), &left = tile<LEFT>(), &right = tile<RIGHT>();
    for (int m = 0; m < 16; m++)
        for (int k = 0; k < 32; k++)
            for (int n = 0; n < 16; n++)
                sum.floats[m][n] += widened(left.halves[m][k]) * widened(right.halves[k / 2][2 * n + k % 2]);
}
