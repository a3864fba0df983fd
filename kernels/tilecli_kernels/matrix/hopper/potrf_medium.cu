// The Cholesky factors of a batch of matrices of up to SLABS x 32 rows, a matrix to a warp, so that it needs no
// barrier.
//
// The lower triangle lies in shared memory. A lane has one row in each slab of 32, and the warp goes left-looking
// through panels of PANEL columns.

typedef struct { Matrix a, out; i64 batch; f64 jitter; } Arguments;

#define PANEL 8
#define RUN (16 / (int)sizeof(Number))
// A slab's rows end with its diagonal block, and are an odd number of runs long, so that they fall in different banks.
#define LINE(slab) (32 * ((slab) + 1) + RUN)
#define START(slab) (32 * (slab) * (16 * ((slab) + 1) + RUN))

struct __align__(16) Run { Number at[RUN]; };

// The panel from column `left`, whose diagonal block is in slab FIRST.
template <int FIRST> DEVICE bool factor_panel(Number* triangle, int left) {
    constexpr int count = SLABS - FIRST;
    const auto own = [&](int r, int k) { return (Run*)(triangle + START(FIRST + r) + THREAD * LINE(FIRST + r) + k); };
    const Number* const diagonal_rows = triangle + START(FIRST) + left % 32 * LINE(FIRST);
    Number rows[count][PANEL] = {};
    _Pragma("unroll 2") for (int k = 0; k < left; k += RUN) {
        Run known[count];
        UNROLL for (int r = 0; r < count; r++) known[r] = *own(r, k);
        UNROLL for (int j = 0; j < PANEL; j++) {
            const Run other = *(const Run*)(diagonal_rows + j * LINE(FIRST) + k);
            UNROLL for (int n = 0; n < RUN; n++) UNROLL for (int r = 0; r < count; r++) {
                rows[r][j] = fused(negated(known[r].at[n]), conjugated(other.at[n], true), rows[r][j]);
            }
        }
    }
    UNROLL for (int r = 0; r < count; r++) UNROLL for (int j = 0; j < PANEL; j += RUN) {
        const Run given = *own(r, left + j);
        UNROLL for (int n = 0; n < RUN; n++) rows[r][j + n] = plus(given.at[n], rows[r][j + n]);
    }
    const bool definite = factor_rows(rows, 32, left % 32);
    UNROLL for (int r = 0; r < count; r++) UNROLL for (int j = 0; j < PANEL; j += RUN) {
        Run finished;
        UNROLL for (int n = 0; n < RUN; n++) finished.at[n] = rows[r][j + n];
        *own(r, left + j) = finished;
    }
    __syncwarp();
    return definite;
}

template <int FIRST> DEVICE bool factor_from_slab(Number* triangle, int order) {
    bool definite = true;
    ROLLED for (int left = 32 * FIRST; left < min(32 * FIRST + 32, order); left += PANEL) {
        definite &= factor_panel<FIRST>(triangle, left);
    }
    if constexpr (FIRST + 1 < SLABS) definite &= factor_from_slab<FIRST + 1>(triangle, order);
    return definite;
}

KERNEL(THREADS) void potrf_medium(const u8* a_base, u8* out_base, u8* status, u32*, const Arguments p) {
    SHARED __align__(16) Number triangle[START(SLABS)];
    const Matrix a = in_batch(p.a, GROUP), out = in_batch(p.out, GROUP);
    ROLLED for (int slab = 0; slab < SLABS; slab++) {
        ROLLED for (int left = 0; left <= 32 * slab; left += 32) {
            Number held[32];
            fetch(held, 32, 32, PORT_A, a_base, a, 32 * slab, left);
            stash(held, 32, 32, a, triangle + START(slab) + left, LINE(slab));
        }
        __syncwarp();
        const int row = 32 * slab + THREAD;
        Number& pivot = triangle[START(slab) + THREAD * LINE(slab) + row];
        pivot = real_number(row < a.rows ? real_part(pivot) + (Real)p.jitter : 1);
    }
    __syncwarp();
    if (!factor_from_slab<0>(triangle, a.rows)) *status = 1;

    const Walk w = tile_walk(out, 32, 32);
    const i64 step = w.down * out.row + w.across * out.column;
    ROLLED for (int slab = 0; slab < SLABS; slab++) ROLLED for (int left = 0; left < out.rows; left += 32) {
        const int row = 32 * slab + w.row, column = left + w.column;
        // Of this lane's elements, the first `inside` are in the matrix, and the nth is in L if n * slope <= below.
        const int inside = max(row, column) < out.rows ? out.rows - (w.down ? row : column) : 0;
        const int below = row - column, slope = w.across - w.down, stride = w.down * LINE(slab) + w.across;
        const Number* const from = triangle + START(slab) + w.row * LINE(slab) + column;
        i64 at = place(out, row, column);
        _Pragma("unroll 8") for (int n = 0; n < 32; n++, at += step) {
            if (n < inside) put(out_base, at, n * slope <= below ? from[n * stride] : real_number(0));
        }
    }
}
