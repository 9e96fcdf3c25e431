// Vectors of fp32, read from and written to tensors of the one type that the library is built for.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE inline __attribute__((always_inline))
#define ALIGNED alignas(64)
#define SCRATCH ALIGNED static thread_local  // too large for a thread's stack, which may be small
#define UNROLLED _Pragma("GCC unroll 16")

using Size = int64_t;

#ifdef NUMBERS_BF16
using Number = uint16_t;  // the upper half of a float
#else
using Number = float;
#endif

#ifndef TUNECLI_LANES  // the tests define it, to run the code for AVX-512 on any CPU
#ifdef __AVX512F__
#define TUNECLI_LANES 16
#else
#define TUNECLI_LANES 8
#endif
#endif
constexpr Size LANES = TUNECLI_LANES;

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
using Shorts = uint16_t __attribute__((vector_size(4 * LANES)));
using HalfWords = uint16_t __attribute__((vector_size(2 * LANES)));

#include "instructions.h"

constexpr float LOG2_E = 1.4426950408889634f;

INLINE Size smaller(Size a, Size b) { return a < b ? a : b; }
INLINE constexpr Size pieces(Size whole, Size piece) { return (whole + piece - 1) / piece; }

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

INLINE float sum_of(Floats values) {
    float total = 0;
    for (Size lane = 0; lane < LANES; lane++) total += values[lane];
    return total;
}

// The nearest bf16, ties to even, in the upper half of each word.
INLINE Words rounded(Floats values) { return (Words)values + 0x7fff + ((Words)values >> 16 & 1); }

INLINE Floats as_number(Floats values) { return sizeof(Number) == 2 ? (Floats)(rounded(values) & 0xffff0000) : values; }

// A whole vector goes by this: with memcpy, gcc passes some through the stack, at times in halves.
template <class Vector> struct __attribute__((packed)) Unaligned {
    Vector vector;
};

// Bytes from `bytes` on are zero.
template <class Vector> INLINE Vector read_vector(const void* from, size_t bytes = sizeof(Vector)) {
    if (bytes == sizeof(Vector)) return static_cast<const Unaligned<Vector>*>(from)->vector;
    Vector part = {};
    memcpy(&part, from, bytes);
    return part;
}

template <class Vector> INLINE void write_vector(void* to, Vector vector, size_t bytes = sizeof(Vector)) {
    if (bytes == sizeof(Vector)) static_cast<Unaligned<Vector>*>(to)->vector = vector;
    else memcpy(to, &vector, bytes);
}

INLINE HalfWords narrowed(Floats values) { return __builtin_convertvector(rounded(values) >> 16, HalfWords); }

INLINE Floats load(const float* from, Size count = LANES) { return read_vector<Floats>(from, count * sizeof *from); }
INLINE Floats load(const uint16_t* from, Size count = LANES) {
    return (Floats)(widened(read_vector<HalfWords>(from, count * sizeof *from)) << 16);
}

INLINE void store(float* to, Floats values, Size count = LANES) { write_vector(to, values, count * sizeof *to); }
INLINE void store(uint16_t* to, Floats values, Size count = LANES) { write_vector(to, narrowed(values), count * sizeof *to); }

INLINE void stream(float* to, Floats values) { stream_vector(to, values); }
INLINE void stream(uint16_t* to, Floats values) { stream_vector(to, narrowed(values)); }

// Calls body(start, count) for each vector of a row. All but the last are compiled for a constant count.
template <class Body> __attribute__((flatten)) INLINE void along(Size width, Body body) {
    Size start = 0;
    for (; start + LANES <= width; start += LANES) body(start, LANES);
    if (start < width) body(start, width - start);
}

// 2^x for x up to 127, to fp32's precision. It keeps NaN, and is exactly 0 well before products with it would be
// subnormal, which CPUs handle slowly.
INLINE Floats exp2_of(Floats x) {
    constexpr float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the lowest bits
    constexpr float TAYLOR[] = {1.54035304e-4f, 1.33335581e-3f, 9.61812911e-3f, 5.55041087e-2f, 2.40226507e-1f,
                                6.93147181e-1f, 1};
    Floats whole = x + ROUNDER, fraction = x - (whole - ROUNDER), power = splat(TAYLOR[0]);
    UNROLLED for (int term = 1; term < 7; term++) power = power * fraction + TAYLOR[term];
    return x < -80 ? Floats{} : power * (Floats)(((Words)whole + 127) << 23);
}
