// An f64 or c128 product as exact products of bytes: Ozaki scheme II (Ozaki, Uchino and Imamura, 2025).
//
// Each line of a factor, a row of a or a column of b, is rounded to whole units. The integers are multiplied modulo
// each of several numbers, and the Chinese remainder theorem gives their exact sums of products. More moduli allow a
// finer unit. A complex factor has three FORMS, re, im and re + im, whose products give both parts.
//
// An element that dwarfs the rest of its line, such as a dominant diagonal or a permutation's one, is left out of the
// integers and multiplied in f64.
//
// Rounding to units changes a sum by at most half a unit times the other line's 1-norm, which G = |a| |b| must
// outweigh. With lines of even magnitudes it always does. For others, a product of the magnitudes in fp8 bounds G from
// below, and tells how many moduli each block of the result needs. Blocks that need too many are done in f64.

#define FORMS (PARTS == 2 ? 3 : 1)

// What is known of a line, without the element that is left out.
typedef struct __align__(16) {
    // Its 1-norm over its 2-norm, and the root of its count of nonzeros.
    f32 spread, root_count;
    // How much finer its unit must be for the sake of a faint complex part; infinite if residues cannot serve it.
    f32 penalty;
    // The index of the element that is left out, or -1.
    i32 apart;
    // Its 2-norm.
    f64 norm, unused;
} Line;

// It starts the workspace as zeros. `demand[n]` counts the terms of the blocks that need over LEAST_MODULI + n.
typedef struct { u64 uneven, demand[MOST_MODULI - LEAST_MODULI + 1]; } Control;

// The magnitudes in fp8 are scaled so that a line's 2-norm is this.
#define SCALED_NORM 2048.0f

// The power of two that brings a line's 2-norm to between half of `longest` and all of it.
DEVICE f64 unit_of(const Line& line, f64 longest) {
    return line.norm > 0 ? as_double(as_ulong(2 / longest * line.norm) >> 52 << 52) : 1.0;
}

// A unit is at most twice a line's 2-norm over its length. The error from one line's rounding is half a unit times
// the other's 1-norm over the terms that meet its nonzeros. This is both errors, over the 2-norms and in those units.
DEVICE f32 rounding_error(const Line& row, const Line& column) {
    const f32 from_row = row.penalty * fmin(column.spread, row.root_count);
    return fma(column.penalty, fmin(row.spread, column.root_count), from_row);
}

// `powers` has a byte for each byte of a biased integer, and `bias` undoes that bias, all modulo `value`.
typedef struct { u32 powers[3], bias; f32 value, reciprocal; } Modulus;
__constant__ Modulus moduli[MOST_MODULI] = MODULUS_TABLE;

// An integer under 2**23 has the bits of a subnormal f32, whose products round to integers.
DEVICE u32 reduced(u32 x, const Modulus& m) {
    return as_uint(fma(__fmul_rd(as_float(x), m.reciprocal), -m.value, as_float(x)));
}

DEVICE u32 packed(const u32 (&bytes)[4]) {
    return __byte_perm(__byte_perm(bytes[0], bytes[1], 0x40), __byte_perm(bytes[2], bytes[3], 0x40), 0x5410);
}

DEVICE u32 dot_of_bytes(u32 a, u32 b, u32 addend) {
    asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(addend) : "r"(a), "r"(b));
    return addend;
}

// The residues of sums stay in the order of the tensor cores' fragments. A warp's 32 words cover 8 rows of 16 columns.
DEVICE i64 fragment_word(int top, int left, i64 columns) { return top * columns / 4 + left * 2 + THREAD % 32; }
