// The instructions that compilers don't find by themselves. Their headers would take longer to compile than we do.
// `vectors.h` includes this after its types.
#ifndef TUNECLI_INSTRUCTIONS_H  // the tests define it, to put a model of these in their place
#define TUNECLI_INSTRUCTIONS_H

INLINE Words widened(HalfWords halves) {
#ifdef __clang__
    return __builtin_convertvector(halves, Words);
#else  // for which gcc takes four instructions
    Words words;
    asm("vpmovzxwd %1, %0" : "=v"(words) : "vm"(halves));
    return words;
#endif
}

// Adds the products of two bf16 numbers by two.
INLINE Floats add_pair_products(Floats sum, Words left, Words right) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
    return sum;
}

// Adds the eight products of the unsigned bytes of two words by the signed ones of two.
INLINE Ints add_byte_products(Ints sum, const Words* left, const Words* right) {
#ifndef VNNI
    static constexpr Words ONES = 0x10001 + Words{};
    Ints first, second;
    asm("vpmaddubsw %2, %1, %0" : "=v"(first) : "v"(left[0]), "v"(right[0]));
    asm("vpmaddubsw %4, %3, %2; vpaddw %2, %1, %1; vpmaddwd %5, %1, %1; vpaddd %1, %0, %0"
        : "+v"(sum), "+v"(first), "=v"(second) : "v"(left[1]), "v"(right[1]), "m"(ONES));
#elif defined __AVX512F__
    UNROLLED for (Size at = 0; at < 2; at++) asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(left[at]), "v"(right[at]));
#else
    UNROLLED for (Size at = 0; at < 2; at++)
        asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(left[at]), "x"(right[at]));
#endif
    return sum;
}

#endif
