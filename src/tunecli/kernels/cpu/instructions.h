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

// Writes a vector past the caches, to an address that is a multiple of its size.
template <class Vector> INLINE void stream_vector(void* to, Vector vector) {
    asm("vmovntps %1, %0" : "=m"(*(Vector*)to) : "v"(vector));
}

// Adds the products of two bf16 numbers by two.
INLINE Floats add_pair_products(Floats sum, Words left, Words right) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
    return sum;
}

// Adds the four products of a word's unsigned bytes by another's signed ones. Without VNNI, each half of a word keeps
// a sum of its own, which `whole_sums` adds to the other.
INLINE Ints add_byte_products(Ints sum, Words left, Words right) {
#ifndef VNNI
    Ints pairs;
    asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(left), "v"(right));
#elif defined __AVX512F__
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(left), "x"(right));
#endif
    return sum;
}

INLINE Ints whole_sums(Ints sums) {
#ifndef VNNI
    asm("vpmaddwd %1, %0, %0" : "+v"(sums) : "v"(0x10001 + Words{}));
#endif
    return sums;
}

#endif
