// Cholesky's steps on rows that lanes of one warp hold in their registers.

DEVICE Number from_lane(Number x, int lane, int lanes) {
    const auto part = [&](int n) { return __shfl_sync(~0u, part_of(x, n), lane, lanes); };
    return PARTS == 2 ? number(part(0), part(PARTS - 1)) : real_number(part(0));
}

// Of each `lanes` lanes, the first ORDER hold the rows of a diagonal block, and any others rows from below it. The
// block's upper half is ignored, and left undefined. Returns false if a pivot is not positive, which leaves a NaN.
//
// The root and the quotients come from one reciprocal root, each corrected once (Markstein, 1990).
template <int ORDER> DEVICE bool factor_rows(Number (&row)[ORDER], int lanes) {
    const int own = THREAD % lanes;
    // Kept apart from the row, the next pivot waits for one shuffle and not for two.
    Real pivot = 0, root = 0;
    UNROLL for (int k = 0; k < ORDER; k++) if (k == own) pivot = real_part(row[k]);
    UNROLL for (int k = 0; k < ORDER; k++) {
        const Real square = __shfl_sync(~0u, pivot, k, lanes), inverse = rsqrt(square), guess = square * inverse;
        root = fma(fma(-guess, guess, square), (Real)0.5 * inverse, guess);
        const auto divided = [&](Real x) { return fma(fma(-root, x * inverse, x), inverse, x * inverse); };
        const Number x = number(divided(part_of(row[k], 0)), divided(part_of(row[k], PARTS - 1)));
        UNROLL for (int part = 0; part < PARTS; part++) pivot = fma(-part_of(x, part), part_of(x, part), pivot);
        UNROLL for (int j = k + 1; j < ORDER; j++) {
            row[j] = fused(negated(x), conjugated(from_lane(x, j, lanes), true), row[j]);
        }
        row[k] = k == own ? real_number(root) : x;
    }
    return root > 0;
}
