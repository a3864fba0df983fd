// Finds each row's unit: the power of two that brings its 2-norm to between half of LONGEST_LINE and all of it.
//
// Its evenness is its 1-norm, over the most that its 2-norm allows. `lines` has room for whole groups.

// The first rows of a triangle are `exempt`: their sums are too short, and are formed another way.
typedef struct { Matrix m; i64 exempt; } Arguments;

#define LINES 16
#define ACROSS (THREADS / LINES)

KERNEL(THREADS) void measure_lines(const u8* base, Line* lines, u8* refused, u8* doubted, const Arguments p) {
    SHARED f64 sums[2][ACROSS][LINES + 1];
    const Matrix m = p.m;
    const Walk w = walk(runs_by_rows(m), LINES, ACROSS, THREAD, THREADS);
    const int row = GROUP * LINES + w.row;
    const int terms = row < p.exempt || row >= m.rows ? 0 : m.reach <= 0 ? row : m.columns;
    f64 sizes = 0, squares = 0;
    _Pragma("unroll 8") for (int k = w.column; k < terms; k += ACROSS) {
        const Number x = element(PORT_A, base, m, row, k, place(m, row, k));
#if PARTS == 2
        const f64 size = hypot(x.re, x.im);
#else
        const f64 size = fabs(x);
#endif
        sizes += size, squares = fma(size, size, squares);
    }
    sums[0][w.column][w.row] = sizes, sums[1][w.column][w.row] = squares;
    BARRIER();
    if (w.column > 0) return;
    for (int n = 1; n < ACROSS; n++) sizes += sums[0][n][w.row], squares += sums[1][n][w.row];
    if (sizes == 0) {
        lines[row] = {1, -0x1p1000};
        return;
    }
    const f64 unit = as_double(as_ulong(2 / LONGEST_LINE * sqrt(squares)) >> 52 << 52), step = step_for(m.columns);
    lines[row] = {unit, sizes / unit * LEAST_RATIO * rsqrt((f64)m.columns) / (step * step)};
    // Within this range, no sum overflows or underflows as it leaves the units.
    const f64 evenness = squares > 0x1p-800 && squares < 0x1p800 ? sizes * rsqrt(terms * squares) : 0;
    if (evenness < SURE_EVENNESS || m.reach <= 0) *(evenness < LEAST_EVENNESS ? refused : doubted) = 1;
}
