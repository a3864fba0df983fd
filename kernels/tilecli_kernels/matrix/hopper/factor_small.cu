// The Cholesky factors, or INVERTING the inverses, of a batch of lower triangles of up to SUBGROUP rows.
//
// Matrices pass through shared memory both ways, so that any layout moves in whole sectors.

typedef struct { Matrix a, out; i64 batch; f64 jitter; } Arguments;

// Lanes that each read a row need an odd stride. Those that all read one row need it aligned, for wide loads.
#define LINE (SUBGROUP + (INVERTING ? 16 / (int)sizeof(Number) : 1))

// A lane has a row. Returns false if a pivot is not positive.
DEVICE bool factor(Number* tile) {
    Number row[1][SUBGROUP];
    UNROLL for (int k = 0; k < SUBGROUP; k++) row[0][k] = tile[MEMBER * LINE + k];
    const bool definite = factor_rows(row, SUBGROUP);
    UNROLL for (int k = 0; k < SUBGROUP; k++) tile[MEMBER * LINE + k] = k <= MEMBER ? row[0][k] : real_number(0);
    return definite;
}

// A lane solves for a column of the identity. Returns false if anything is not finite, which spreads to the last row.
DEVICE bool invert(Number* tile) {
    Number& pivot = tile[MEMBER * (LINE + 1)];
    pivot = reciprocal(pivot);
    __syncwarp();
    Number x[SUBGROUP];
    UNROLL for (int i = 0; i < SUBGROUP; i++) {
        Number rest = real_number(i == MEMBER);
        UNROLL for (int k = 0; k < i; k++) rest = fused(negated(tile[i * LINE + k]), x[k], rest);
        x[i] = times(rest, tile[i * LINE + i]);
    }
    __syncwarp();
    UNROLL for (int i = 0; i < SUBGROUP; i++) tile[i * LINE + MEMBER] = i >= MEMBER ? x[i] : real_number(0);
    return is_finite(magnitude(x[SUBGROUP - 1]));
}

KERNEL(THREADS) void factor_small(const u8* a_base, u8* out_base, u8* status, u32*, const Arguments p) {
    SHARED __align__(16) Number tiles[THREADS * LINE];
    Number* const tile = tiles + THREAD / SUBGROUP * SUBGROUP * LINE;
    // Spare subgroups must take part in the shuffles too, so they factor the last matrix.
    const i64 own = (i64)GROUP * (THREADS / SUBGROUP) + THREAD / SUBGROUP, index = min(own, p.batch - 1);
    const Matrix a = in_batch(p.a, index), out = in_batch(p.out, index);

    Number held[SUBGROUP];
    fetch(held, SUBGROUP, SUBGROUP, PORT_A, a_base, a, 0, 0);
    stash(held, SUBGROUP, SUBGROUP, a, tile, LINE);
    __syncwarp();
    Number& pivot = tile[MEMBER * (LINE + 1)];
    if (MEMBER >= a.rows) pivot = real_number(1);
    else if (!INVERTING) pivot = real_number(real_part(pivot) + (Real)p.jitter);
    const bool fine = INVERTING ? invert(tile) : factor(tile);
    __syncwarp();
    if (own >= p.batch) return;
    if (!fine) *status = 1;

    const Walk w = tile_walk(out, SUBGROUP, SUBGROUP);
    const i64 step = w.down * out.row + w.across * out.column;
    i64 at = place(out, w.row, w.column);
    UNROLL for (int n = 0; n < SUBGROUP; n++, at += step) {
        const Number value = tile[(w.row + n * w.down) * LINE + w.column + n * w.across];
        if (n < out.rows && MEMBER < out.rows) put(out_base, at, value);
    }
}
