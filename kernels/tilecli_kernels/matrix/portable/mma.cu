// Hopper's f64 tensor cores, through inline PTX that its OpenCL compiler takes too.

#if TENSOR_CORES
#define MMA(sum, a0, a1, b) asm volatile( \
    "mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
    : "+d"(sum(0)), "+d"(sum(b_step)), "+d"(sum(a_step)), "+d"(sum(a_step + b_step)) : "d"(a0), "d"(a1), "d"(b))
#define WHOLE(n) sums[n]
#define REAL(n) sums[n].re
#define IMAGINARY(n) sums[n].im

// Adds four terms, as IEEE's fused products, to 2 x 2 sums of every thread in a warp. A thread's sums for a1 lie
// `a_step` after those for a0, and its sums for the second b `b_step` after those for the first.
DEVICE void add_block(Number* sums, int a_step, int b_step, Number a0, Number a1, Number b) {
#if PARTS == 1
    MMA(WHOLE, a0, a1, b);
#else
    MMA(REAL, a0.re, a1.re, b.re);
    MMA(IMAGINARY, a0.re, a1.re, b.im);
    MMA(REAL, a0.im, a1.im, -b.im);
    MMA(IMAGINARY, a0.im, a1.im, b.re);
#endif
}
#endif
