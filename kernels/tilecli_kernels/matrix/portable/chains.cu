// What the solve and the Cholesky panel share: thread blocks that hand finished rows to each other while they run.
//
// A thread block draws its tile from a counter, so all those that it waits for have already started.

// OpenCL's own fence need not reach other work-groups.
#ifdef HAS_PTX
#define FENCE() asm volatile("membar.gl;" ::: "memory")
#else
#define FENCE() mem_fence(CLK_GLOBAL_MEM_FENCE)
#endif

// Waits for a row, unless it is among the `known` finished ones, and returns their new count.
DEVICE int await(volatile GLOBAL i32* finished_rows, int known, int row) {
    if (row < known) return known;
    do known = *finished_rows; while (known <= row);
    FENCE();
    return known;
}

// One thread calls this, after a barrier that follows the rows' stores.
DEVICE void report(volatile GLOBAL i32* finished_rows, int count) {
    FENCE();
    *finished_rows = count;
}

// Turns the sums of the TILE_K rows from `first` into right-hand sides: alpha times what `x_tile` holds, less the sums.
DEVICE void subtract_sums(const Number* sums, Number alpha, LOCAL Number* x_tile, int first) {
    const int own = OWN_ROW - first;
    if (own >= 0 && own < TILE_K) EACH_SUM {
        LOCAL Number* const rest = x_tile + (own + i) * B_LINE + OWN_COLUMN + j;
        *rest = plus(scaled(alpha, *rest), negated(sums[i * WIDE + j]));
    }
}

DEVICE void write_solved(LOCAL const Number* solved, GLOBAL u8* base, Matrix x, int top, int left) {
    const Walk w = tile_walk(x, TILE_K, COLUMNS);
    const i64 step = w.down * x.row + w.across * x.column;
    i64 at = place(x, top + w.row, left + w.column);
    UNROLL for (int n = 0; n < B_HELD; n++, at += step) {
        const int i = w.row + n * w.down, j = w.column + n * w.across;
        if (top + i < x.rows && left + j < x.columns) put(base, at, solved[i * B_LINE + j]);
    }
}
