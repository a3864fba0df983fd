// An f32 or c64 product on the 16-bit tensor cores. Each line of a factor, a row of a or a column of b, is scaled by a
// power of two and split into SLICES 16-bit matrices that add up to it.
//
// Two f16 slices hold 23 bits, and take three products (Ootomo and Yokota, 2022), but they lose bits of any element
// that is 2**28 times under its line's peak. Three bf16 slices hold all 24 bits over 2**150, and take six products.
// The f16 product runs first, and finds the results that such losses might put outside the bound. A few are formed
// again as dot products; where there are many, the bf16 product does their tiles again.

// What the passes find out about a line. All starts as zeros.
typedef struct __attribute__((aligned(16))) {
    // The bits of the largest magnitude.
    u32 peak;
    // The 1-norm at the f16 scale, rounded up to NORM_UNIT.
    u32 norm;
    // The bit `1 << SLICES` is set if that split loses bits of an element.
    u32 lossy;
    // Whether it has just one nonzero, so that its products are selections.
    u32 selects;
    // The bits of the smallest nonzero magnitude, negated.
    u32 least;
    u32 unused;
    Band band;
} Line;

// What the launches of one product tell each other, and the counts of results that were done again.
typedef struct { u32 lossy, not_finite, marked, unused; u64 by_dot_products, by_bf16; } Control;

// Where a factor's lines and bands start in the workspace, in bytes, and how many lines each matrix has.
typedef struct { i64 lines, bands, count; } Survey;

#define NORM_UNIT 1024.0f

// A line is divided by 2**exponent, which brings its peak as high as f16 holds it, or to just under 2**51 for bf16.
DEVICE int exponent_of(u32 peak, int slices) {
    return max(slices == 2 ? (int)((peak + 0x1000) >> 23) - 127 - 15 : (int)(peak >> 23) - 127 - 50, -126);
}

DEVICE f32 power_of_two(int exponent) { return as_float((u32)(exponent + 127) << 23); }
