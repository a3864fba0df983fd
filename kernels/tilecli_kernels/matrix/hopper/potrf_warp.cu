// Cholesky's steps on rows that lanes of one warp hold in their registers.

DEVICE Number from_lane(Number x, int lane, int lanes) {
    const auto part = [&](int n) { return __shfl_sync(~0u, part_of(x, n), lane, lanes); };
    return PARTS == 2 ? number(part(0), part(PARTS - 1)) : real_number(part(0));
}

// In each `lanes` lanes, those from `first` hold the rows of a diagonal block in `rows[0]`. Later lanes and all the
// other `rows` hold rows from below it. The block's upper half is ignored, and left undefined. Returns false if a pivot
// is not positive, which leaves a NaN.
//
// The root and the quotients come from one reciprocal root, each corrected once (Markstein, 1990).
template <int COUNT, int ORDER> DEVICE bool factor_rows(Number (&rows)[COUNT][ORDER], int lanes, int first = 0) {
    const int own = THREAD % lanes - first;
    // Kept apart from the row, the next pivot waits for only one shuffle, and absorbs no small terms.
    Real pivot = 0, taken = 0, root = 0;
    UNROLL for (int k = 0; k < ORDER; k++) if (k == own) pivot = real_part(rows[0][k]);
    UNROLL for (int k = 0; k < ORDER; k++) {
        const Real square = __shfl_sync(~0u, pivot - taken, first + k, lanes), inverse = rsqrt(square);
        const Real guess = square * inverse;
        root = fma(fma(-guess, guess, square), (Real)0.5 * inverse, guess);
        const auto divided = [&](Real x) { return fma(fma(-root, x * inverse, x), inverse, x * inverse); };
        UNROLL for (int r = 0; r < COUNT; r++) {
            rows[r][k] = number(divided(part_of(rows[r][k], 0)), divided(part_of(rows[r][k], PARTS - 1)));
        }
        const Number x = rows[0][k];
        UNROLL for (int part = 0; part < PARTS; part++) taken = fma(part_of(x, part), part_of(x, part), taken);
        UNROLL for (int j = k + 1; j < ORDER; j++) {
            const Number other = negated(conjugated(from_lane(x, first + j, lanes), true));
            UNROLL for (int r = 0; r < COUNT; r++) rows[r][j] = fused(rows[r][k], other, rows[r][j]);
        }
        if (k == own) rows[0][k] = real_number(root);
    }
    return root > 0;
}
