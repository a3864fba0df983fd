// What the solve and the factorization share. Each goes along its tile in panels of 16 terms, and its thread blocks
// wait for each other within one launch. A block draws its task from a counter, so those it waits for have started.

// Thread 0 waits until the counter passes `place`, and remembers what it saw. The block's next barrier lets all in.
DEVICE void await_progress(const u32* counter, int& known, int place) {
    if (THREAD == 0) while (place >= known) {
        asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(known) : "l"(counter) : "memory");
    }
}

// Publishes all that the block wrote before its last barrier.
DEVICE void report_progress(u32* counter, int count) {
    if (THREAD == THREADS - 1)
        asm volatile("st.release.gpu.global.s32 [%0], %1;" :: "l"(counter), "r"(count) : "memory");
}

// Sets the stage's b to `visit(sum, line, term)` of the 16 rows of sums from `first`.
template <typename Visit> DEVICE void stage_rows(const Sums& sums, Stage& stage, int first, Visit visit) {
    UNROLL for (int i = 0; i < TALL; i++) if (FRAGMENT_TOP(i) == first) {
        const auto line = [&](int n) { return FRAGMENT_LEFT(n / 4) + LANE_COLUMN + n % 2; };
        const auto term = [&](int n) { return LANE_ROW + n / 2 % 2 * 8; };
        Number rest[4 * WIDE];
        UNROLL for (int n = 0; n < 4 * WIDE; n++) rest[n] = visit(sum_at(sums, i, n / 4, n % 4), line(n), term(n));
        UNROLL for (int n = 0; n < 4 * WIDE; n++) stage.b.at(line(n), term(n)) = rest[n];
    }
}

// Makes the 16 x 16 triangle at row `first` of a stage's a ready for `substitute`. Rows from `stored` on get a 1.
DEVICE void prepare_pivots(Stage& stage, int first, int stored, Number* reciprocals) {
    // A warp that is not busy with the sums, if there is one.
    const int row = THREAD - (first / 16 + 1) % WARPS_DOWN * WARPS_ACROSS * 32;
    if (row < 0 || row >= TILE_K) return;
    if (A_CONJUGATED) UNROLL for (int term = 0; term < TILE_K; term++) {
        stage.a.at(first + row, term) = conjugated(stage.a.at(first + row, term), true);
    }
    Number& pivot = stage.a.at(first + row, row);
    if (row >= stored) pivot = real_number(1);
    reciprocals[row] = reciprocal(pivot);
}

// Writes a stage's b to x, whose rows are its lines. `wanted(line, term)` is false where a zero belongs instead.
template <typename Wanted>
DEVICE void write_stage(Stage& stage, u8* x_base, const Matrix& x, int left, int k, Wanted wanted) {
    const Walk w = walk(B_K_MAJOR, COLUMNS, TILE_K, THREAD, THREADS);
    // All are read first, as each store would otherwise wait for its own.
    Number solved[COLUMNS * TILE_K / THREADS];
#define EACH_SOLVED UNROLL for (int n = 0, line = w.row, term = w.column; n < COLUMNS * TILE_K / THREADS; \
    n++, line += w.down, term += w.across)
    EACH_SOLVED solved[n] = wanted(left + line, k + term) ? stage.b.at(line, term) : real_number(0);
    const i64 at = (left + w.row) * x.row + (k + w.column) * x.column, step = w.down * x.row + w.across * x.column;
    if (left + COLUMNS <= x.rows && k + TILE_K <= x.columns) EACH_SOLVED put(x_base, at + n * step, solved[n]);
    else EACH_SOLVED if (left + line < x.rows && k + term < x.columns) put(x_base, at + n * step, solved[n]);
}

DEVICE void write_zeros(Stage& stage, u8* x_base, const Matrix& x, int left, int top) {
    ROLLED for (int k = top; k < top + ROWS; k += TILE_K) {
        write_stage(stage, x_base, x, left, k, [](int, int) { return false; });
    }
}
