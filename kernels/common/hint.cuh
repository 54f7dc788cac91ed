// Tells nvcc-compare how many terms a pass of a kernel's hot loop computes, and how it is launched.
#pragma once

#ifdef NVCC_COMPARE
struct CompareHint {
    char kernels[64], unit[16], opcode[16];
    float per_unit;
    unsigned threads, dynamic_shared;
};
#define OPCODES_PER_TERM(kernel, opcode, count, shared_bytes)                                      \
    extern "C" __device__ const CompareHint nvcc_compare_##kernel = {                              \
        "^" #kernel "$", "term", opcode, count, 0, shared_bytes};
#else
#define OPCODES_PER_TERM(kernel, opcode, count, shared_bytes)
#endif
