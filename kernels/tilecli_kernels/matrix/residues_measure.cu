// Finds each row's unit: the power of two that brings its 2-norm to between half of LONGEST_LINE and all of it.
//
// A row is refused unless its 1-norm is EVENNESS of the most that its 2-norm allows. Two such lines of sizes point
// nearly the same way, so their product outweighs what rounding to units can lose.

#define LINES 16
#define ACROSS (THREADS / LINES)

KERNEL(THREADS) void measure_lines(const u8* base, f64* units, u8* refused, const Matrix m) {
    SHARED f64 sums[2][ACROSS][LINES + 1];
    const Walk w = walk(runs_by_rows(m), LINES, ACROSS, THREAD, THREADS);
    const int row = GROUP * LINES + w.row;
    f64 sizes = 0, squares = 0;
    _Pragma("unroll 8") for (int k = w.column; k < m.columns; k += ACROSS) {
        const Number x = get(PORT_A, base, place(m, min(row, m.rows - 1), k));
#if PARTS == 2
        const f64 size = hypot(x.re, x.im);
#else
        const f64 size = fabs(x);
#endif
        sizes += size, squares = fma(size, size, squares);
    }
    sums[0][w.column][w.row] = sizes, sums[1][w.column][w.row] = squares;
    BARRIER();
    if (w.column > 0 || row >= m.rows) return;
    for (int n = 1; n < ACROSS; n++) sizes += sums[0][n][w.row], squares += sums[1][n][w.row];
    // Within this range, no sum overflows or underflows as it leaves the units.
    const bool even = squares > 0x1p-800 && squares < 0x1p800 && sizes >= EVENNESS * sqrt(m.columns * squares);
    if (!even && sizes != 0) *refused = 1;
    units[row] = even ? as_double(as_ulong(2 / LONGEST_LINE * sqrt(squares)) >> 52 << 52) : 1;
}
