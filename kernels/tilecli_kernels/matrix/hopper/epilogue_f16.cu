// The epilogue of products whose 16-bit factors go to the tensor cores as they are.

// A triangle's masked zeros turn an infinity or NaN in b into NaNs that do not depend on it. Where the 64 rows of b at
// the diagonal hold one, the sums that came out NaN are done again, a term at a time.
DEVICE void mend_piece(
    Number* piece, const u8* a_base, const u8* b_base, Matrix a, Matrix b, int side, int top, int left
) {
    const int column = left + THREAD % 32, block = top / 64 * 64;
    if (column >= min(left + PIECE, b.columns)) return;
    bool spoiled = false;
    ROLLED for (int k = block; k < min(block + 64, b.rows); k++) {
        spoiled |= !is_finite(get(PORT_B, b_base, place(b, k, column)));
    }
    ROLLED for (int row = top; spoiled && row < min(top + 16, a.rows); row++) {
        Number& sum = piece[(row - top) * PIECE_LINE + column - left];
        if (sum == sum) continue;
        sum = a.unit ? get(PORT_B, b_base, place(b, row, column)) : 0;
        ROLLED for (int k = row + side * a.reach; k >= 0 && k < b.rows && sum == sum; k -= side) {
            sum = fma(get(PORT_A, a_base, place(a, row, k)), get(PORT_B, b_base, place(b, k, column)), sum);
        }
    }
}

DEVICE bool all_finite(const f32 (&sums)[SUMS]) {
    f32 nan_if_not[4] = {};
    UNROLL for (int n = 0; n < SUMS; n++) nan_if_not[n % 4] = fma(sums[n], 0.0f, nan_if_not[n % 4]);
    return nan_if_not[0] + nan_if_not[1] + nan_if_not[2] + nan_if_not[3] == 0;
}

template <bool ALL, typename Arguments> DEVICE void write_mended(
    const f32 (&sums)[SUMS], u8* room, const u8* a_base, const u8* b_base, const u8* c_base, u8* out_base,
    const Arguments& p, u32 index, int top, int left
) {
    const bool spoiled = p.side && __any_sync(~0u, !all_finite(sums));
    write_sums<ALL>(sums, room, c_base, out_base, p, index, top, left, [&](Number* piece, int, int first) {
        if (spoiled) mend_piece(piece, a_base, b_base, in_batch(p.a, index), in_batch(p.b, index), p.side, top, first);
        return true;
    });
}
