// Cholesky's steps on rows that lanes of one warp hold in their registers.

DEVICE Number from_lane(Number x, int lane, int lanes) {
    const auto part = [&](int n) { return __shfl_sync(~0u, part_of(x, n), lane, lanes); };
    return PARTS == 2 ? number(part(0), part(PARTS - 1)) : real_number(part(0));
}

// A quotient from a near reciprocal of its divisor, corrected once (Markstein, 1990).
DEVICE Number divided(Number x, Real divisor, Real inverse) {
    const auto part = [&](int n) {
        const Real guess = part_of(x, n) * inverse;
        return fma(fma(-divisor, guess, part_of(x, n)), inverse, guess);
    };
    return number(part(0), part(PARTS - 1));
}

// A square root from a near reciprocal of it, corrected once.
DEVICE Real root_of(Real square, Real inverse) {
    const Real guess = square * inverse;
    return fma(fma(-guess, guess, square), (Real)0.5 * inverse, guess);
}

// In each `lanes` lanes, the first rows of the first lanes are a diagonal block, and all others lie below it. The
// block's upper half is ignored, and left undefined. Returns false if a pivot is not positive, which leaves a NaN.
template <int COUNT, int ORDER> DEVICE bool factor_rows(Number (&rows)[COUNT][ORDER], int lanes) {
    const int own = THREAD % lanes;
    // Kept apart from the row, the next pivot waits for only one shuffle, and absorbs no small terms.
    Real pivot = 0, taken = 0, root = 0;
    UNROLL for (int k = 0; k < ORDER; k++) if (k == own) pivot = real_part(rows[0][k]);
    UNROLL for (int k = 0; k < ORDER; k++) {
        const Real square = __shfl_sync(~0u, pivot - taken, k, lanes), inverse = rsqrt(square);
        root = root_of(square, inverse);
        UNROLL for (int n = 0; n < COUNT; n++) rows[n][k] = divided(rows[n][k], root, inverse);
        const Number x = rows[0][k];
        UNROLL for (int part = 0; part < PARTS; part++) taken = fma(part_of(x, part), part_of(x, part), taken);
        UNROLL for (int j = k + 1; j < ORDER; j++) {
            const Number factor = conjugated(from_lane(x, j, lanes), true);
            UNROLL for (int n = 0; n < COUNT; n++) rows[n][j] = fused(negated(rows[n][k]), factor, rows[n][j]);
        }
        if (k == own) rows[0][k] = real_number(root);
    }
    return root > 0;
}
