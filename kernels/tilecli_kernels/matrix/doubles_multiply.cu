// out = alpha a b + beta c, for an a that is general, lower triangular or SYMMETRIC with its lower triangle stored.

// `aligned` says that each even element of out's rows may be stored together with the next.
typedef struct { Matrix a, b, c, out; Finish finish; i64 aligned; } Arguments;

// Groups that run side by side come from this many blocks of rows, so that they share both factors in the L2 cache.
#define BAND 8

// The fragments on the diagonal go term by term, so that nothing from beyond it enters a sum, not even as a zero.
DEVICE void add_triangle(Sums& sums, Stage& stage, int top, const Matrix& a) {
    Real added[WIDE][4] = {};
    _Pragma("unroll 4") for (int k = 0; k < DEPTH; k++) UNROLL for (int half = 0; half < 2; half++) {
        const int row = LANE_ROW + 8 * half;
        const Real factor = k == row && a.unit ? 1 : stage.a.at(top + row, k);
        UNROLL for (int j = 0; j < WIDE; j++) UNROLL for (int n = 0; n < 2; n++) {
            const Real other = stage.b.at(FRAGMENT_LEFT(j) + LANE_COLUMN + n, k);
            if (k <= row + a.reach + a.unit) added[j][2 * half + n] = fma(factor, other, added[j][2 * half + n]);
        }
    }
    UNROLL for (int i = 0; i < TALL; i++) if (FRAGMENT_TOP(i) == top) {
        UNROLL for (int j = 0; j < WIDE; j++) UNROLL for (int n = 0; n < 4; n++) sums[i][j][n] += added[j][n];
    }
}

// One row of a warp's fragments, a thread's pairs of columns from `column` on.
DEVICE void write_row(
    Number (&values)[WIDE][2], const u8* c_base, u8* out_base, const Matrix& c, const Matrix& out, const Arguments& p, int row, int column
) {
    const Finish& f = p.finish;
    const int end = row >= out.rows ? 0 : f.upper == PRODUCT ? out.columns : row + 1;
#define EACH_VALUE UNROLL for (int j = 0; j < WIDE; j++) UNROLL for (int n = 0, at = column + 8 * j; n < 2; n++, at++)
    EACH_VALUE {
        const Number addend = f.adds && at < end ? get(PORT_C, c_base, place(c, row, at)) : 0;
        values[j][n] = finished(f, values[j][n], addend, false);
    }
    if (p.aligned && column + 8 * WIDE - 6 <= end) {
        UNROLL for (int j = 0; j < WIDE; j++) put_run(out_base, place(out, row, column) + 8 * j, values[j]);
    } else {
        EACH_VALUE if (at < end) put(out_base, place(out, row, at), values[j][n]);
    }
    if (f.upper <= UNUSED) return;
    EACH_VALUE if (f.upper != MIRRORED) values[j][n] = f.upper == ADDEND && at < end ? get(PORT_C, c_base, place(c, at, row)) : 0;
    EACH_VALUE if (at < end - 1) put(out_base, place(out, at, row), values[j][n]);
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_GROUPS)
void multiply_doubles(const u8* a_base, const u8* b_base, const u8* c_base, u8* out_base, const __grid_constant__ Arguments p) {
    extern __shared__ Stage ring[];
    const u32 strips = (p.out.columns + COLUMNS - 1) / COLUMNS, blocks = (p.out.rows + ROWS - 1) / ROWS;
    const u32 index = GROUP / (strips * blocks), tile = GROUP % (strips * blocks);
    const u32 band = tile / (BAND * strips) * BAND, height = min(blocks - band, BAND), within = tile - band * strips;
    // The last rows of a triangle have the longest sums, so they start first.
    const int top = (blocks - 1 - band - within % height) * ROWS, left = within / height * COLUMNS;
    if (p.finish.upper != PRODUCT && left >= top + ROWS) return;
    const Matrix a = in_batch(p.a, index), b = in_batch(p.b, index);
    const bool triangular = a.reach <= 0;
    const int depth = triangular ? min(a.columns, top + ROWS) : a.columns, dense = triangular ? top : depth;

    const auto load = [&](int k) {
        Stage& stage = ring[(u32)k / DEPTH % STAGES];
        if (k < depth) {
            stage.a.load<SYMMETRIC>(a_base, a, top, k);
            stage.b.load<false>(b_base, b, left, k);
        }
        commit_loads();
    };
    ROLLED for (int k = 0; k < (STAGES - 1) * DEPTH; k += DEPTH) load(k);

    Sums sums = {};
    ROLLED for (int k = 0; k < dense; k += DEPTH) {
        Stage& stage = ring[(u32)k / DEPTH % STAGES];
        await_stage();
        add_terms(sums, stage, 0, 0);
        load(k + (STAGES - 1) * DEPTH);
        add_terms(sums, stage, 8, 0);
    }
    ROLLED for (int k = dense; k < depth; k += DEPTH) {
        Stage& stage = ring[(u32)k / DEPTH % STAGES];
        await_stage();
        load(k + (STAGES - 1) * DEPTH);
        ROLLED for (int term = 0; term < DEPTH; term += 8) add_terms(sums, stage, term, k - top + 16);
        if (owns_rows_from(k - top)) add_triangle(sums, stage, k - top, a);
    }

    const Matrix c = in_batch(p.c, index), out = in_batch(p.out, index);
    ROLLED for (int turn = 0; turn < 2 * TALL; turn++) {
        Number values[WIDE][2];
        UNROLL for (int each = 0; each < 2 * TALL; each++) if (each == turn) {
            UNROLL for (int j = 0; j < WIDE; j++) UNROLL for (int n = 0; n < 2; n++) values[j][n] = sums[each / 2][j][each % 2 * 2 + n];
        }
        const int row = top + FRAGMENT_TOP(turn / 2) + turn % 2 * 8 + LANE_ROW;
        write_row(values, c_base, out_base, c, out, p, row, left + FRAGMENT_LEFT(0) + LANE_COLUMN);
    }
}
