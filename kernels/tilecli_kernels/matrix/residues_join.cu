// out = alpha a b + beta c, from the residues of a b. Those of a TRIANGULAR a lack its diagonal, which often dwarfs
// the rest of its row.
//
// A sum is congruent to that of its residues times their `weights`, modulo the product of all moduli. Such numbers are
// kept as three digits, each short enough for f64 to sum it exactly.

typedef struct { Arguments product; i64 columns, plane; } Joining;
typedef struct { f64 digits[3]; } Long;

__constant__ Long weights[MODULI] = WEIGHT_TABLE;

DEVICE Long minus(Long x, Long y) {
    UNROLL for (int d = 0; d < 3; d++) x.digits[d] -= y.digits[d];
    return x;
}

// The congruent number nearest to zero, which comes out exact if f64 can hold it.
DEVICE f64 least_congruent(Long x) {
    const Long whole = PRODUCT_OF_MODULI;
    const f64 times = rint(x.digits[2] * (1 / whole.digits[2]));
    UNROLL for (int d = 0; d < 3; d++) x.digits[d] = fma(-times, whole.digits[d], x.digits[d]);
    const f64 high = x.digits[2] + x.digits[1], lost = x.digits[1] - (high - x.digits[2]);
    return high + (lost + x.digits[0]);
}

KERNEL(THREADS) void join_residues(
    const u8* planes, const Line* a_lines, const Line* b_lines, const u8* a_base, const u8* b_base,
    const u8* c_base, u8* out_base, const __grid_constant__ Joining joining
) {
    const Arguments& p = joining.product;
    const u32 strips = joining.columns / (THREADS / 2);
    const int top = GROUP / strips * 8, left = GROUP % strips * (THREADS / 2) + THREAD / 32 * 16;
    if (left >= (p.finish.upper == PRODUCT ? p.out.columns : top + 8)) return;
    u32 words[FORMS * MODULI];
    UNROLL for (int n = 0; n < FORMS * MODULI; n++) {
        words[n] = ((const u32*)(planes + n * joining.plane))[fragment_word(top, left, joining.columns)];
    }
    const int row = top + THREAD % 32 / 4, column = left + THREAD % 4 * 2;
    const f64 row_unit = a_lines[row].unit;
    Number values[WIDE][2];
#if TRIANGULAR
    const Number pivot = conjugated(element(PORT_A, a_base, p.a, row, row, place(p.a, row, row)), p.a.conjugated);
    Number beside[4];
    UNROLL for (int n = 0; n < 4; n++) {
        const int line = column + n / 2 * 8 + n % 2;
        beside[n] = conjugated(element(PORT_B, b_base, p.b, line, row, place(p.b, line, row)), p.b.conjugated);
    }
#endif
    UNROLL for (int n = 0; n < 4; n++) {
        Long sums[FORMS] = {};
        UNROLL for (int plane = 0; plane < FORMS * MODULI; plane++) UNROLL for (int d = 0; d < 3; d++) {
            f64& digit = sums[plane / MODULI].digits[d];
            digit = fma((f64)(words[plane] >> 8 * n & 255), weights[plane % MODULI].digits[d], digit);
        }
        const f64 unit = row_unit * b_lines[column + n / 2 * 8 + n % 2].unit;
#if PARTS == 2
        const Long real = minus(sums[0], sums[1]), imaginary = minus(minus(sums[2], sums[0]), sums[1]);
        values[n / 2][n % 2] = number(unit * least_congruent(real), unit * least_congruent(imaginary));
#else
        values[n / 2][n % 2] = unit * least_congruent(sums[0]);
#endif
#if TRIANGULAR
        values[n / 2][n % 2] = fused(pivot, beside[n], values[n / 2][n % 2]);
#endif
    }
    write_row(values, c_base, out_base, p.c, p.out, p, row, column);
}
