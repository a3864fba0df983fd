// An f64 or c128 product as exact products of bytes (Ozaki, Uchino and Imamura, 2025).
//
// Each line of a factor, a row of a or a column of b, is rounded to whole units. The integers are multiplied modulo
// each of MODULI numbers, and the Chinese remainder theorem gives their exact sums of products. A complex factor has
// three FORMS, re, im and re + im, whose products give both parts.
//
// Rounding to units changes a sum by at most half a unit times both lines' 1-norms, which |a| |b| must outweigh. Lines
// of even sizes always do. For others, one more product tells: that of their sizes, counted in whole steps.

#define FORMS (PARTS == 2 ? 3 : 1)

// The product of two lines' steps must reach the sum of what they are `owed`.
typedef struct { f64 unit, owed; } Line;

// In units. A line's root mean square is between half of STEPS and all of them.
DEVICE f64 step_for(int depth) { return LONGEST_LINE / STEPS * rsqrt((f64)depth); }

// `powers` has a byte for each of 256**0 to 256**7, and `bias` undoes BIAS, all modulo `value`.
typedef struct { u32 powers[2], bias; f32 value, reciprocal; } Modulus;
__constant__ Modulus moduli[MODULI] = MODULUS_TABLE;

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
