// A lower triangle in the registers of SIDE by SIDE threads. Rows and columns are dealt out in turn (2D cyclic), so all
// threads keep an equal share of the work as a factorization moves down the diagonal. A thread's element (r, c) is the
// matrix's (r SIDE + row, c SIDE + column). It holds those with c <= r; where one lies above the diagonal, it is junk.

typedef struct { Matrix a, out; i64 count; Real jitter; } Arguments;

#define SUBGROUP (SIDE * SIDE)
#define SUBGROUPS (THREADS / SUBGROUP)
#define PADDED (SIDE * HELD)
#define TRIANGLE (HELD * (HELD + 1) / 2)
#define AT(r, c) ((r) * ((r) + 1) / 2 + (c))

// A thread's place: its matrix in the batch, and its first row and column.
typedef struct { i64 matrix; int row, column; } Seat;

// Neighbouring threads take neighbouring addresses.
DEVICE Seat seat_in(Matrix m) {
    const int slow = THREAD % SUBGROUP / SIDE, fast = THREAD % SIDE;
    Seat seat;
    seat.matrix = (i64)GROUP * SUBGROUPS + THREAD / SUBGROUP;
    seat.row = runs_by_rows(m) ? slow : fast;
    seat.column = runs_by_rows(m) ? fast : slow;
    return seat;
}

// A thread's element (r, c). Past the last row, and in the spare subgroups of the last thread block, the matrix is the
// identity.
DEVICE Number load_element(GLOBAL const u8* base, Matrix a, Seat seat, i64 count, int r, int c) {
    const int rows = seat.matrix < count ? a.rows : 0;
    const i64 first = place(in_batch(a, seat.matrix), seat.row, seat.column);
    Number value = real_number(r == c && seat.row == seat.column);
    if (r * SIDE + seat.row < rows && (c < r || seat.column <= seat.row)) {
        value = get(PORT_A, base, first + r * SIDE * a.row + c * SIDE * a.column);
    }
    return value;
}

// Writes the zeros above the diagonal too.
DEVICE void store_triangle(const Number* held, GLOBAL u8* base, Matrix out, Seat seat, i64 count) {
    const int rows = seat.matrix < count ? out.rows : 0;
    const i64 first = place(in_batch(out, seat.matrix), seat.row, seat.column);
    UNROLL for (int r = 0; r < HELD; r++) UNROLL for (int c = 0; c < HELD; c++) {
        Number value = real_number(0);
        if (c < r || (c == r && seat.column <= seat.row)) value = held[AT(r, c <= r ? c : r)];
        if (r * SIDE + seat.row < rows && c * SIDE + seat.column < rows) {
            put(base, first + r * SIDE * out.row + c * SIDE * out.column, value);
        }
    }
}

// The threads that hold column `step` of a block of columns put it where their subgroup can read it.
DEVICE void share_column(const Number* held, LOCAL Number* column, Seat seat, int block, int step) {
    if (seat.column == step) {
        UNROLL for (int r = 0; r < HELD; r++) if (r >= block) column[r * SIDE + seat.row] = held[AT(r, block)];
    }
}
