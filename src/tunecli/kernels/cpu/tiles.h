// Intel's AMX: eight registers, each set to 16 rows of 64 bytes. Strides are in bytes.
#ifndef TUNECLI_TILES_H  // the tests define it, to put a model of these instructions in their place
#define TUNECLI_TILES_H
#include "vectors.h"

// The registers are a thread's to use while one of these lives. It leaves their shapes as oneDNN may have set them.
class Tiles {
    struct ALIGNED Shapes {
        uint8_t palette = 1, reserved[15] = {};
        uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
        uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } ours, theirs;

public:
    Tiles() {
        asm volatile("sttilecfg %0" : "=m"(theirs));
        asm volatile("ldtilecfg %0" : : "m"(ours));
    }
    ~Tiles() { asm volatile("ldtilecfg %0" : : "m"(theirs)); }
};

template <int TILE> INLINE void zero_tile() { asm volatile("tilezero %%tmm%c0" : : "i"(TILE)); }

template <int TILE> INLINE void load_tile(const void* from, Size stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(TILE) : "memory");
}

template <int TILE> INLINE void store_tile(void* to, Size stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(TILE) : "memory");
}

template <int SUM, int LEFT, int RIGHT> INLINE void add_tile_product() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(SUM), "i"(LEFT), "i"(RIGHT));
}

#endif
