// Tiles on their way from global memory, through registers, to shared memory.

// A subgroup is the part of a thread block that moves one tile. MEMBER is a thread's index in it.
#ifndef SUBGROUP
#define SUBGROUP THREADS
#endif
#define MEMBER (SUBGROUP == THREADS ? THREAD : THREAD % SUBGROUP)

DEVICE Walk tile_walk(Matrix m, int height, int width) {
    return walk(runs_by_rows(m), height, width, MEMBER, SUBGROUP);
}

// Returns the element at offset `at`, which may lie outside what is stored.
DEVICE Number element(int port, GLOBAL const u8* base, Matrix m, int row, int column, i64 at) {
    Number value = real_number(m.unit && row == column);
    if (row < m.rows && column < m.columns && column - row <= m.reach) value = get(port, base, at);
    return value;
}

// Only starts the loads, so that other work can hide them.
DEVICE void fetch(Number* held, int height, int width, int port, GLOBAL const u8* base, Matrix m, int top, int left) {
    const Walk w = tile_walk(m, height, width);
    const i64 step = w.down * m.row + w.across * m.column;
    int row = top + w.row, column = left + w.column;
    i64 at = place(m, row, column);
    const bool whole = top + height <= m.rows && left + width <= m.columns && left + width - 1 - top <= m.reach;
    if (whole) {
        UNROLL for (int n = 0; n < height * width / SUBGROUP; n++, at += step) held[n] = get(port, base, at);
    } else {
        UNROLL for (int n = 0; n < height * width / SUBGROUP; n++, at += step, row += w.down, column += w.across) {
            held[n] = element(port, base, m, row, column, at);
        }
    }
}

DEVICE void stash(const Number* held, int height, int width, Matrix m, LOCAL Number* tile, int line) {
    const Walk w = tile_walk(m, height, width);
    const int first = w.row * line + w.column, step = w.down * line + w.across;
    UNROLL for (int n = 0; n < height * width / SUBGROUP; n++) {
        tile[first + n * step] = conjugated(held[n], m.conjugated);
    }
}
