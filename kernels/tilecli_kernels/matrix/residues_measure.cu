// Finds each row's unit: the power of two that brings its 2-norm to between half of LONGEST_LINE and all of it.
//
// Its evenness is its 1-norm, over the most that its 2-norm allows. `lines` has room for whole groups.

// The first rows of a triangle are `exempt`: their sums are too short, and are formed another way.
typedef struct { Matrix m; i64 exempt; } Arguments;

#define LINES 16
#define ACROSS (THREADS / LINES)

// Over a row: the sizes, their squares, and the sizes of each part.
enum { SIZES, SQUARES, OF_PARTS, TOTALS = OF_PARTS + (PARTS == 2 ? 2 : 0) };

KERNEL(THREADS) void measure_lines(const u8* base, Line* lines, u8* refused, u8* doubted, const Arguments p) {
    SHARED f64 shares[TOTALS][ACROSS][LINES + 1];
    const Matrix m = p.m;
    const bool triangular = m.reach <= 0;
    const Walk w = walk(runs_by_rows(m), LINES, ACROSS, THREAD, THREADS);
    const int row = GROUP * LINES + w.row;
    const int terms = row < p.exempt || row >= m.rows ? 0 : triangular ? row : m.columns;
    f64 totals[TOTALS] = {};
    _Pragma("unroll 8") for (int k = w.column; k < terms; k += ACROSS) {
        const Number x = element(PORT_A, base, m, row, k, place(m, row, k));
#if PARTS == 2
        const f64 size = hypot(x.re, x.im);
        totals[OF_PARTS] += fabs(x.re), totals[OF_PARTS + 1] += fabs(x.im);
#else
        const f64 size = fabs(x);
#endif
        totals[SIZES] += size, totals[SQUARES] = fma(size, size, totals[SQUARES]);
    }
    UNROLL for (int t = 0; t < TOTALS; t++) shares[t][w.column][w.row] = totals[t];
    BARRIER();
    if (w.column > 0) return;
    for (int n = 1; n < ACROSS; n++) UNROLL for (int t = 0; t < TOTALS; t++) totals[t] += shares[t][n][w.row];
    const f64 sizes = totals[SIZES], squares = totals[SQUARES];
    if (sizes == 0) {  // its sums are exact, whatever the other line is owed
        lines[row] = {1, -0x1p1000};
        return;
    }
#if PARTS == 2
    // The parts share a unit, which would drown a faint one, such as the step in complex-step differentiation.
    const f64 fainter = fmin(totals[OF_PARTS], totals[OF_PARTS + 1]);
    if (fainter > 0 && fainter < sizes / 16) *refused = 1;
#endif
    const f64 unit = as_double(as_ulong(2 / LONGEST_LINE * sqrt(squares)) >> 52 << 52), step = step_for(m.columns);
    lines[row] = {unit, sizes / unit * LEAST_RATIO * rsqrt((f64)m.columns) / (step * step)};
    // Within this range, no sum overflows or underflows as it leaves the units.
    const f64 evenness = squares > 0x1p-800 && squares < 0x1p800 ? sizes * rsqrt(terms * squares) : 0;
    // A triangle's row meets only a part of b's column, which may not be even.
    if (evenness < SURE_EVENNESS || triangular) *(evenness < LEAST_EVENNESS ? refused : doubted) = 1;
}
