// The Cholesky factors of a batch of matrices of up to SUBGROUP rows, a row to a lane.
//
// Matrices pass through shared memory both ways, so that any layout moves in whole sectors.

typedef struct { Matrix a, out; i64 batch; f64 jitter; } Arguments;

#define LINE (SUBGROUP + 1)

KERNEL(THREADS) void potrf_small(const u8* a_base, u8* out_base, u8* status, u32*, const Arguments p) {
    SHARED Number tiles[THREADS * LINE];
    Number* const tile = tiles + THREAD / SUBGROUP * SUBGROUP * LINE;
    // Spare subgroups must take part in the shuffles too, so they factor the last matrix.
    const i64 own = (i64)GROUP * (THREADS / SUBGROUP) + THREAD / SUBGROUP, index = min(own, p.batch - 1);
    const Matrix a = in_batch(p.a, index), out = in_batch(p.out, index);

    Number rows[1][SUBGROUP];
    auto& row = rows[0];
    fetch(row, SUBGROUP, SUBGROUP, PORT_A, a_base, a, 0, 0);
    stash(row, SUBGROUP, SUBGROUP, a, tile, LINE);
    __syncwarp();
    Number& pivot = tile[MEMBER * (LINE + 1)];
    pivot = real_number(MEMBER < a.rows ? real_part(pivot) + (Real)p.jitter : 1);
    UNROLL for (int k = 0; k < SUBGROUP; k++) row[k] = tile[MEMBER * LINE + k];
    const bool definite = factor_rows(rows, SUBGROUP);
    UNROLL for (int k = 0; k < SUBGROUP; k++) tile[MEMBER * LINE + k] = k <= MEMBER ? row[k] : real_number(0);
    __syncwarp();
    if (own >= p.batch) return;
    if (!definite) *status = 1;

    const Walk w = tile_walk(out, SUBGROUP, SUBGROUP);
    const i64 step = w.down * out.row + w.across * out.column;
    i64 at = place(out, w.row, w.column);
    UNROLL for (int n = 0; n < SUBGROUP; n++, at += step) {
        const Number value = tile[(w.row + n * w.down) * LINE + w.column + n * w.across];
        if (n < out.rows && MEMBER < out.rows) put(out_base, at, value);
    }
}
