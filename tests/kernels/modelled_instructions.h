// AVX-512's bf16 and byte instructions in plain C++, as Intel's manual defines them, for CPUs that lack them.
#define TUNECLI_INSTRUCTIONS_H
#define TUNECLI_LANES 16
#include <stdint.h>

using ModelledFloats = float __attribute__((vector_size(64)));
using ModelledInts = int32_t __attribute__((vector_size(64)));
using ModelledWords = uint32_t __attribute__((vector_size(64)));
using ModelledHalves = uint16_t __attribute__((vector_size(32)));
#define MODELLED __attribute__((noinline)) static

MODELLED ModelledWords widened(ModelledHalves halves) { return __builtin_convertvector(halves, ModelledWords); }

template <class Vector> MODELLED void stream_vector(void* to, Vector vector) {
    if ((uintptr_t)to % sizeof vector) __builtin_trap();
    __builtin_memcpy(to, &vector, sizeof vector);
}

MODELLED ModelledFloats add_pair_products(ModelledFloats sum, ModelledWords left, ModelledWords right) {
    sum += (ModelledFloats)(left & 0xffff0000) * (ModelledFloats)(right & 0xffff0000);
    return sum + (ModelledFloats)(left << 16) * (ModelledFloats)(right << 16);
}

#ifdef VNNI
MODELLED ModelledInts add_byte_products(ModelledInts sum, ModelledWords left, ModelledWords right) {
    for (int shift = 0; shift < 32; shift += 8)
        sum += (ModelledInts)(left >> shift & 255) * ((ModelledInts)(right << (24 - shift)) >> 24);
    return sum;
}

MODELLED ModelledInts whole_sums(ModelledInts sums) { return sums; }
#else
MODELLED ModelledInts add_byte_products(ModelledInts sum, ModelledWords left, ModelledWords right) {
    using Shorts = uint16_t __attribute__((vector_size(64)));
    Shorts sums = (Shorts)sum;
    for (int half = 0; half < 32; half++) {
        const uint8_t* lefts = (const uint8_t*)&left + 2 * half;
        const int8_t* rights = (const int8_t*)&right + 2 * half;
        int pair = lefts[0] * rights[0] + lefts[1] * rights[1];
        sums[half] += pair > INT16_MAX ? INT16_MAX : pair < INT16_MIN ? INT16_MIN : pair;
    }
    return (ModelledInts)sums;
}

MODELLED ModelledInts whole_sums(ModelledInts sums) { return (sums >> 16) + ((ModelledInts)((ModelledWords)sums << 16) >> 16); }
#endif
