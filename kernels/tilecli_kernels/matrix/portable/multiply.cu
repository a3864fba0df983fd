// out = alpha a b + beta c, for a general or lower triangular a. No term from beyond the triangle enters a sum, not
// even as a zero, so a NaN reaches only the results that depend on it.

typedef struct { Matrix a, b, c, out; Epilogue epilogue; } Arguments;

#define STAGED_ROWS (ROWS * sizeof(Number) > 256 ? ROWS / 2 : ROWS)
#define OUT_LINE (COLUMNS + PAD)
#define OUT_SIZE (STAGED_ROWS * OUT_LINE)

// Adds the first `count` terms, rounded up to a multiple of TALL.
DEVICE void add_first_terms(Number* sums, LOCAL const Number* a, LOCAL const Number* b, int count) {
    for (int k = 0; k < count; k += TALL) {
        UNROLL for (int n = 0; n < TALL; n++) add_term(sums, a, b, k + n, 0);
    }
}

// Adds the terms up to the diagonal, which this thread's first row meets `ahead` places into the tile.
DEVICE void add_triangle(Number* sums, LOCAL const Number* a, LOCAL const Number* b, int ahead, bool with_diagonal) {
    add_first_terms(sums, a, b, ahead);
    if (with_diagonal) {
        UNROLL for (int n = 0; n < TALL; n++) add_term(sums, a, b, ahead + n, n);
    } else {
        UNROLL for (int n = 0; n < TALL; n++) add_term(sums, a, b, ahead + n, n + 1);
    }
}

DEVICE void write_results(
    LOCAL Number* staged, GLOBAL const u8* c_base, GLOBAL u8* out_base, Matrix c, Matrix out, Epilogue f, int top,
    int left
) {
    const Walk w = tile_walk(out, STAGED_ROWS, COLUMNS);
    const i64 step = w.down * out.row + w.across * out.column;
    i64 at = place(out, top + w.row, left + w.column);
    if (f.upper == PRODUCT && !f.adds) {
        const int rows = out.rows - top - w.row, columns = out.columns - left - w.column;
        UNROLL for (int n = 0; n < STAGED_ROWS * COLUMNS / THREADS; n++, at += step) {
            const Number sum = staged[(w.row + n * w.down) * OUT_LINE + w.column + n * w.across];
            if (n * w.down < rows && n * w.across < columns) put(out_base, at, apply_epilogue(f, sum, sum, false));
        }
        return;
    }
    for (int n = 0; n < STAGED_ROWS * COLUMNS / THREADS; n++, at += step) {
        const int i = w.row + n * w.down, j = w.column + n * w.across, row = top + i, column = left + j;
        if (row < out.rows && column < out.columns && (f.upper == PRODUCT || column <= row)) {
            const Number addend = f.adds ? get(PORT_C, c_base, place(c, row, column)) : real_number(0);
            staged[i * OUT_LINE + j] = apply_epilogue(f, staged[i * OUT_LINE + j], addend, row == column);
            put(out_base, at, staged[i * OUT_LINE + j]);
        }
    }
}

DEVICE void write_opposites(
    LOCAL const Number* staged, GLOBAL const u8* c_base, GLOBAL u8* out_base, Matrix c, Matrix out, Epilogue f, int top,
    int left
) {
    const Walk w = walk(!runs_by_rows(out), STAGED_ROWS, COLUMNS, THREAD, THREADS);
    for (int n = 0; n < STAGED_ROWS * COLUMNS / THREADS; n++) {
        const int i = w.row + n * w.down, j = w.column + n * w.across, row = top + i, column = left + j;
        if (row < out.rows && column < row) {
            Number value = f.upper == MIRRORED ? conjugated(staged[i * OUT_LINE + j], f.hermitian) : real_number(0);
            if (f.upper == ADDEND) value = get(PORT_C, c_base, place(c, column, row));
            put(out_base, place(out, column, row), value);
        }
    }
}

KERNEL(BOUNDS) void multiply_tiles(
    GLOBAL const u8* a_base, GLOBAL const u8* b_base, GLOBAL const u8* c_base, GLOBAL u8* out_base, const Arguments p
) {
    SHARED Number tiles[A_SIZE + B_SIZE > OUT_SIZE ? A_SIZE + B_SIZE : OUT_SIZE] __attribute__((aligned(16)));
    const u32 strips = (p.out.columns + COLUMNS - 1) / COLUMNS, blocks = (p.out.rows + ROWS - 1) / ROWS,
        block_id = GROUP;
    // The last rows of a triangle have the longest sums, so they start first.
    const int left = block_id % strips * COLUMNS, top = (blocks - 1 - block_id / strips % blocks) * ROWS;
    const u32 index = block_id / strips / blocks;
    if (p.epilogue.upper != PRODUCT && left >= top + ROWS) return;
    const Matrix a = in_batch(p.a, index), b = in_batch(p.b, index);
    const bool triangular = a.reach <= 0;
    const int k_end = triangular ? min(a.columns, top + ROWS) : a.columns;

    Number sums[TALL * WIDE], a_held[A_HELD], b_held[B_HELD];
    EACH_SUM sums[i * WIDE + j] = real_number(0);
    fetch(a_held, ROWS, TILE_K, PORT_A, a_base, a, top, 0);
    fetch(b_held, TILE_K, COLUMNS, PORT_B, b_base, b, 0, left);
    for (int k = 0; k < k_end; k += TILE_K) {
        stash(a_held, ROWS, TILE_K, a, tiles, A_LINE);
        stash(b_held, TILE_K, COLUMNS, b, tiles + A_SIZE, B_LINE);
        BARRIER();
        if (k + TILE_K < k_end) {
            fetch(a_held, ROWS, TILE_K, PORT_A, a_base, a, top, k + TILE_K);
            fetch(b_held, TILE_K, COLUMNS, PORT_B, b_base, b, k + TILE_K, left);
        }
        const int ahead = top + OWN_ROW >= a.rows ? -1 : triangular ? top - k + OWN_ROW : k_end - k;
        if (ahead >= TILE_K) add_terms(sums, tiles, tiles + A_SIZE);
        else if (!triangular) add_first_terms(sums, tiles, tiles + A_SIZE, ahead);
        else if (ahead >= 0) add_triangle(sums, tiles, tiles + A_SIZE, ahead, a.reach == 0 || a.unit);
        BARRIER();
    }

    const Matrix c = in_batch(p.c, index), out = in_batch(p.out, index);
    for (int first = 0; first < ROWS; first += STAGED_ROWS) {
        if (OWN_ROW >= first && OWN_ROW < first + STAGED_ROWS) {
            EACH_SUM tiles[(OWN_ROW - first + i) * OUT_LINE + OWN_COLUMN + j] = sums[i * WIDE + j];
        }
        BARRIER();
        write_results(tiles, c_base, out_base, c, out, p.epilogue, top + first, left);
        BARRIER();
        if (p.epilogue.upper > UNUSED) write_opposites(tiles, c_base, out_base, c, out, p.epilogue, top + first, left);
        BARRIER();
    }
}
