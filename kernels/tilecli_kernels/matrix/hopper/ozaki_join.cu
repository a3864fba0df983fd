// out = alpha a b + beta c, from the residues of a b and the elements that were left out of them.
//
// A sum is congruent to that of its residues times their `weights`, modulo the product of all moduli. Such numbers are
// stored as DIGITS, each short enough for f64 to sum it exactly.

typedef struct { Blocks blocks; i64 plane; } Joining;
typedef struct { f64 digits[DIGITS]; } Long;

__constant__ Long weights[MODULI] = WEIGHT_TABLE;

DEVICE Long minus(Long x, Long y) {
    UNROLL for (int d = 0; d < DIGITS; d++) x.digits[d] -= y.digits[d];
    return x;
}

// The congruent number nearest to zero, which comes out exact if f64 can hold it.
DEVICE f64 least_congruent(Long x) {
    const Long whole = PRODUCT_OF_MODULI;
    const f64 times = rint(x.digits[DIGITS - 1] * (1 / whole.digits[DIGITS - 1]));
    UNROLL for (int d = 0; d < DIGITS; d++) x.digits[d] = fma(-times, whole.digits[d], x.digits[d]);
    f64 high = x.digits[DIGITS - 1], lost = 0;
    UNROLL for (int d = DIGITS - 2; d > 0; d--) {
        const f64 sum = high + x.digits[d];
        lost += x.digits[d] - (sum - high), high = sum;
    }
    return high + (lost + x.digits[0]);
}

KERNEL(THREADS) void ozaki_join(
    const u8* planes, const Line* a_lines, const Line* b_lines, const u8* a_base, const u8* b_base,
    const u8* c_base, u8* out_base, const u8* workspace, const __grid_constant__ Joining joining
) {
    const Arguments& p = joining.blocks.product;
    const u32 strips = joining.blocks.line / (THREADS / 2);
    const int top = GROUP / strips * 8, left = GROUP % strips * (THREADS / 2) + THREAD / 32 * 16;
    if (left >= (p.epilogue.upper == PRODUCT ? p.out.columns : top + 8)) return;
    u32 words[FORMS * MODULI];
    UNROLL for (int n = 0; n < FORMS * MODULI; n++) {
        words[n] = ((const u32*)(planes + n * joining.plane))[fragment_word(top, left, joining.blocks.line)];
    }
    const int row = top + THREAD % 32 / 4, column = left + THREAD % 4 * 2;
    const Line a_line = a_lines[row];
    const auto of_a = [&](int k) {
        return conjugated(element(PORT_A, a_base, p.a, row, k, place(p.a, row, k)), p.a.conjugated);
    };
    const auto of_b = [&](int k, int line) {
        return conjugated(element(PORT_B, b_base, p.b, line, k, place(p.b, line, k)), p.b.conjugated);
    };
    f64 units[4];
    Number apart[4] = {};
    UNROLL for (int n = 0; n < 4; n++) {
        const int line = column + n / 2 * 8 + n % 2;
        const Line b_line = b_lines[line];
        units[n] = unit_of(a_line, LONGEST_LINE) * unit_of(b_line, LONGEST_LINE);
        if (a_line.apart >= 0) apart[n] = fused(of_a(a_line.apart), of_b(a_line.apart, line), apart[n]);
        if (b_line.apart >= 0 && b_line.apart != a_line.apart) {
            apart[n] = fused(of_a(b_line.apart), of_b(b_line.apart, line), apart[n]);
        }
    }
    const bool left_to_f64 = is_left_to_f64(joining.blocks, workspace, top, left);
    Number values[WIDE][2];
    UNROLL for (int n = 0; n < 4; n++) {
        Long sums[FORMS] = {};
        UNROLL for (int plane = 0; plane < FORMS * MODULI; plane++) UNROLL for (int d = 0; d < DIGITS; d++) {
            f64& digit = sums[plane % FORMS].digits[d];
            digit = fma((f64)(words[plane] >> 8 * n & 255), weights[plane / FORMS].digits[d], digit);
        }
#if PARTS == 2
        const Long real = minus(sums[0], sums[1]), imaginary = minus(minus(sums[2], sums[0]), sums[1]);
        const Number sum = number(units[n] * least_congruent(real), units[n] * least_congruent(imaginary));
#else
        const Number sum = units[n] * least_congruent(sums[0]);
#endif
        values[n / 2][n % 2] = plus(sum, apart[n]);
    }
    if (!left_to_f64) write_row(values, c_base, out_base, p.c, p.out, p, row, column);
}
