// a x = alpha b for a lower triangular a.
//
// A thread block takes a strip of columns through all the rows. If CHAINED, it takes one block of rows, and waits for
// the thread blocks above it as it needs their results.

typedef struct { Matrix a, b, x; Epilogue epilogue; i64 chains; } Arguments;

// `counters` starts as zeros: the thread blocks that have started, then each chain's finished rows.
KERNEL(BOUNDS) void solve_tiles(
    GLOBAL const u8* a_base, GLOBAL const u8* b_base, GLOBAL u8* x_base, GLOBAL u8* status, GLOBAL u8* counters,
    const Arguments p
) {
    SHARED Number a_tile[A_SIZE] __attribute__((aligned(16)));
    SHARED Number x_tile[B_SIZE] __attribute__((aligned(16)));
    SHARED Number reciprocals[TILE_K] __attribute__((aligned(16)));
    const int order = p.x.rows;
#if CHAINED
    SHARED u32 ticket;
    if (THREAD == 0) ticket = atomic_inc((GLOBAL u32*)counters);
    BARRIER();
    const u32 chain = ticket % (u32)p.chains;
    const int begin = ticket / (u32)p.chains * ROWS, end = begin + 1;
    volatile GLOBAL i32* const finished_rows = (volatile GLOBAL i32*)counters + 1 + chain;
    int known_rows = 0;
#define AWAIT_ROW(row) if (THREAD == 0) known_rows = await(finished_rows, known_rows, row)
#else
#define AWAIT_ROW(row)
    const u32 chain = GROUP;
    const int begin = 0, end = order;
#endif
    const u32 strips = (p.x.columns + COLUMNS - 1) / COLUMNS;
    const int left = chain % strips * COLUMNS;
    const u32 index = chain / strips;
    const Matrix a = in_batch(p.a, index), b = in_batch(p.b, index), x = in_batch(p.x, index);
    const Number alpha = number(p.epilogue.alpha[0], p.epilogue.alpha[1]);

    for (int top = begin; top < end; top += ROWS) {
        const int bottom = min(top + ROWS, order);
        Number sums[TALL * WIDE], a_held[A_HELD], x_held[B_HELD];
        EACH_SUM sums[i * WIDE + j] = real_number(0);
        fetch(a_held, ROWS, TILE_K, PORT_A, a_base, a, top, 0);
        if (top > 0) AWAIT_ROW(0);
        BARRIER();
        if (top > 0) fetch(x_held, TILE_K, COLUMNS, PORT_SOLVED, x_base, x, 0, left);
        else fetch(x_held, TILE_K, COLUMNS, PORT_B, b_base, b, 0, left);

        for (int k = 0; k < top; k += TILE_K) {
            const int next = k + TILE_K;
            stash(a_held, ROWS, TILE_K, a, a_tile, A_LINE);
            stash(x_held, TILE_K, COLUMNS, x, x_tile, B_LINE);
            fetch(a_held, ROWS, TILE_K, PORT_A, a_base, a, top, next);
            if (next < top) AWAIT_ROW(next);
            BARRIER();
            if (next < top) fetch(x_held, TILE_K, COLUMNS, PORT_SOLVED, x_base, x, next, left);
            else fetch(x_held, TILE_K, COLUMNS, PORT_B, b_base, b, next, left);
            add_terms(sums, a_tile, x_tile);
            BARRIER();
        }

        for (int k = top; k < bottom; k += TILE_K) {
            LOCAL const Number* const triangle = a_tile + (k - top) * A_LINE;
            stash(a_held, ROWS, TILE_K, a, a_tile, A_LINE);
            stash(x_held, TILE_K, COLUMNS, b, x_tile, B_LINE);
            BARRIER();
            if (k + TILE_K < bottom) {
                fetch(a_held, ROWS, TILE_K, PORT_A, a_base, a, top, k + TILE_K);
                fetch(x_held, TILE_K, COLUMNS, PORT_B, b_base, b, k + TILE_K, left);
            }
            subtract_sums(sums, alpha, x_tile, k - top);
            if (THREAD < TILE_K) reciprocals[THREAD] = reciprocal(triangle[THREAD * A_LINE + THREAD]);
            BARRIER();
            if (THREAD < COLUMNS) substitute(triangle, reciprocals, x_tile + THREAD, status);
            BARRIER();
            write_solved(x_tile, x_base, x, k, left);
            if (top + OWN_ROW >= k + TILE_K) add_terms(sums, a_tile, x_tile);
            GLOBAL_BARRIER();
        }
    }
#if CHAINED
    if (THREAD == 0) report(finished_rows, begin + ROWS);
#endif
}
