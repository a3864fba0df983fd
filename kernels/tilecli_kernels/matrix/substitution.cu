// Solves a lower triangle of UNKNOWNS rows in shared memory, a column to a thread. No block is inverted, so it is
// backward stable. The includer gives the triangle's and the column's strides.

#ifndef UNKNOWNS
#define UNKNOWNS TILE_K
#endif

// A quotient is a product with the reciprocal, corrected once (Markstein, 1990). Anything not finite spreads to the
// last row, and sends the column to the loop that divides.
DIVERGENT void substitute(
    LOCAL const Number* a, LOCAL const Number* reciprocals, LOCAL Number* column, GLOBAL u8* status
) {
    Number x[UNKNOWNS];
    UNROLL for (int i = 0; i < UNKNOWNS; i++) x[i] = column[i * X_DOWN];
    // Four unknowns at a time, so that the later rows' updates are independent and their reads are wide.
    UNROLL for (int first = 0; first < UNKNOWNS; first += 4) UNROLL for (int i = first; i < UNKNOWNS; i++) {
        UNROLL for (int k = first; k < first + 4; k++) {
            if (k < i) x[i] = fused(negated(a[i * A_DOWN + k * A_ACROSS]), x[k], x[i]);
        }
        if (i < first + 4) {
            const Number guess = times(x[i], reciprocals[i]);
            x[i] = fused(fused(negated(a[i * (A_DOWN + A_ACROSS)]), guess, x[i]), reciprocals[i], guess);
        }
    }
    if (is_finite(magnitude(x[UNKNOWNS - 1]))) {
        UNROLL for (int i = 0; i < UNKNOWNS; i++) column[i * X_DOWN] = x[i];
        return;
    }
    ROLLED for (int i = 0; i < UNKNOWNS; i++) {
        Number rest = column[i * X_DOWN];
        ROLLED for (int k = 0; k < i; k++) {
            rest = fused(negated(a[i * A_DOWN + k * A_ACROSS]), column[k * X_DOWN], rest);
        }
        if (magnitude(a[i * (A_DOWN + A_ACROSS)]) == 0) *status = 1;
        column[i * X_DOWN] = quotient(rest, a[i * (A_DOWN + A_ACROSS)]);
    }
}
