// The first columns of a Cholesky factor, with all the rows below them, in one launch.
//
// Transposed, these are the x of conj(L11) x = b, where b is the same part of a. So a thread block takes one square
// tile as a chained solve does, but one on the diagonal factors TILE_K rows at a time where the others substitute.

typedef struct { Matrix l11, b, x; i64 batch; Real jitter; } Arguments;

#define EACH_ELEMENT \
    UNROLL for (int n = 0, i = THREAD / COLUMNS, j = THREAD % COLUMNS; n < B_HELD; n++, i += THREADS / COLUMNS)

// `diagonal` is the column of the tile in which the first of these rows meets the diagonal.
DEVICE void add_jitter(Number* held, Matrix b, int diagonal, Real jitter) {
    const Walk w = tile_walk(b, TILE_K, COLUMNS);
    UNROLL for (int n = 0; n < B_HELD; n++) {
        if (w.column + n * w.across == diagonal + w.row + n * w.down) held[n] = plus(held[n], real_number(jitter));
    }
}

// Factors the rows in `x_tile`, which meet the diagonal from column `first`, and gives `a_tile` the same as columns of
// conj(L11). A thread keeps one column in its registers. Returns its pivot, or 1 if it has none.
DEVICE Real factor_rows(LOCAL Number* x_tile, LOCAL Number* a_tile, int first) {
    Number x[TILE_K];
    Real pivot = 1;
    if (THREAD < COLUMNS) UNROLL for (int i = 0; i < TILE_K; i++) x[i] = x_tile[i * B_LINE + THREAD];
    UNROLL for (int step = 0; step < TILE_K; step++) {
        LOCAL Number* const row = x_tile + step * B_LINE;
        if (THREAD < COLUMNS) {
            const Number scale = real_number(rsqrt(real_part(row[first + step])));
            if (THREAD == first + step) pivot = real_part(x[step]);
            x[step] = scaled(scale, x[step]);
            UNROLL for (int i = 0; i < TILE_K; i++) {
                if (i > step) x[i] = fused(negated(conjugated(scaled(scale, row[first + i]), 1)), x[step], x[i]);
                if (i == step + 1) row[B_LINE + THREAD] = x[i];
            }
        }
        BARRIER();
    }
    if (THREAD < COLUMNS) {
        const Real root = sqrt(pivot);
        UNROLL for (int i = 0; i < TILE_K; i++) {
            const Number value = THREAD > first + i ? x[i] : real_number(THREAD == first + i ? root : 0);
            x_tile[i * B_LINE + THREAD] = value;
            a_tile[THREAD * A_LINE + i] = conjugated(value, 1);
        }
    }
    return pivot;
}

// `counters` starts as zeros: the thread blocks that have started, then the finished rows of each strip of columns.
KERNEL(BOUNDS) void cholesky_panel(
    GLOBAL const u8* b_base, GLOBAL u8* x_base, GLOBAL u8* status, GLOBAL u8* counters, const Arguments p
) {
    SHARED Number a_tile[A_SIZE] __attribute__((aligned(16)));
    SHARED Number x_tile[B_SIZE] __attribute__((aligned(16)));
    SHARED Number reciprocals[TILE_K] __attribute__((aligned(16)));
    SHARED u32 ticket;
    if (THREAD == 0) ticket = atomic_inc((GLOBAL u32*)counters);
    BARRIER();
    const u32 strips = (p.x.columns + COLUMNS - 1) / COLUMNS, index = ticket % (u32)p.batch;
    const int top = ticket / (u32)p.batch / strips * ROWS, left = ticket / (u32)p.batch % strips * COLUMNS;
    const int bottom = min(top + ROWS, p.x.rows);
    const Matrix l11 = in_batch(p.l11, index), b = in_batch(p.b, index), x = in_batch(p.x, index);
    if (left < top) {
        for (int k = top; k < bottom; k += TILE_K) EACH_ELEMENT {
            if (k + i < bottom) put(x_base, place(x, k + i, left + j), real_number(0));
        }
        return;
    }
    volatile GLOBAL i32* const finished = (volatile GLOBAL i32*)counters + 1 + index * strips;
    volatile GLOBAL i32 *const of_diagonal = finished + top / COLUMNS, *const of_own = finished + left / COLUMNS;
    const bool on_diagonal = left == top;
    int known = 0;
    // Two warps wait side by side, one for each factor.
#define AWAIT_ROW(row) if ((THREAD & ~32) == 0) known = await(THREAD ? of_own : of_diagonal, known, row)

    Number sums[TALL * WIDE], a_held[A_HELD], x_held[B_HELD], b_held[B_HELD];
    EACH_SUM sums[i * WIDE + j] = real_number(0);
    fetch(b_held, TILE_K, COLUMNS, PORT_B, b_base, b, top, left);
    // Each turn adds the terms that the turn before fetched.
    for (int k = 0; k <= top; k += TILE_K) {
        if (k > 0) {
            stash(a_held, ROWS, TILE_K, l11, a_tile, A_LINE);
            stash(x_held, TILE_K, COLUMNS, x, x_tile, B_LINE);
        }
        if (k < top) AWAIT_ROW(k);
        BARRIER();
        if (k < top) {
            fetch(a_held, ROWS, TILE_K, PORT_SOLVED, x_base, l11, top, k);
            fetch(x_held, TILE_K, COLUMNS, PORT_SOLVED, x_base, x, k, left);
        }
        if (k > 0) add_terms(sums, a_tile, x_tile);
        BARRIER();
    }

    for (int k = top; k < bottom; k += TILE_K) {
        const int first = k - top;
        LOCAL const Number* const triangle = a_tile + first * A_LINE;
        add_jitter(b_held, b, k - left, p.jitter);
        stash(b_held, TILE_K, COLUMNS, b, x_tile, B_LINE);
        if (k + TILE_K < bottom) fetch(b_held, TILE_K, COLUMNS, PORT_B, b_base, b, k + TILE_K, left);
        if (!on_diagonal && THREAD == 0) known = await(of_diagonal, known, k);
        BARRIER();
        if (!on_diagonal) fetch(a_held, ROWS, TILE_K, PORT_SOLVED, x_base, l11, top, k);
        subtract_sums(sums, real_number(1), x_tile, first);
        if (!on_diagonal) stash(a_held, ROWS, TILE_K, l11, a_tile, A_LINE);
        BARRIER();
        if (on_diagonal) {
            if (!(factor_rows(x_tile, a_tile, first) > 0) && left + THREAD < bottom) *status = 1;
        } else {
            if (THREAD < TILE_K) reciprocals[THREAD] = reciprocal(triangle[THREAD * (A_LINE + 1)]);
            BARRIER();
            if (THREAD < COLUMNS) substitute(triangle, reciprocals, x_tile + THREAD, status);
        }
        BARRIER();
        write_solved(x_tile, x_base, x, k, left);
        GLOBAL_BARRIER();
        // The first warp's sums are finished, so it has nothing else to do.
        if (THREAD == 0) report(of_own, k + TILE_K);
        if (OWN_ROW >= first + TILE_K) add_terms(sums, a_tile, x_tile);
        BARRIER();
    }
}
