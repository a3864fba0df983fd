// The Cholesky factors of a batch of matrices whose lower triangle fits in a thread block's shared memory.
//
// A thread has one row, and a warp a slab of 32. They go left-looking through panels of PANEL columns. The rows are
// padded to whole panels.

typedef struct { Matrix a, out; i64 batch; f64 jitter; } Arguments;

#define RUN (16 / (int)sizeof(Number))
// A slab's rows end with its diagonal block, and are an odd number of runs long, so that they fall in different banks.
#define LINE(slab) (32 * ((slab) + 1) + RUN)
#define START(slab) (32 * (slab) * (16 * ((slab) + 1) + RUN))

struct __align__(16) Run { Number at[RUN]; };
extern __shared__ Run runs[];

DEVICE Number* row_at(int row) { return (Number*)runs + START(row / 32) + row % 32 * LINE(row / 32); }

DEVICE void load_triangle(const u8* base, const Matrix& a, int padded) {
    const Walk w = tile_walk(a, 32, 32);
    // The warps take turns at the blocks of 32 x 32.
    ROLLED for (int slab = 0, block = THREAD / 32;; block += blockDim.x / 32) {
        while (block > slab) block -= ++slab;
        if (32 * slab >= padded) return;
        Number held[32];
        fetch(held, 32, 32, PORT_A, base, a, 32 * slab, 32 * block);
        Number* const to = row_at(32 * slab + w.row) + 32 * block + w.column;
        UNROLL for (int n = 0; n < 32; n++) {
            if (32 * slab + w.row + n * w.down < padded) to[n * (w.down * LINE(slab) + w.across)] = held[n];
        }
    }
}

DEVICE void store_block(u8* base, const Matrix& out, int slab, int left) {
    const Walk w = tile_walk(out, 32, 32);
    const i64 step = w.down * out.row + w.across * out.column;
    const int row = 32 * slab + w.row, column = left + w.column;
    // Of this lane's elements, the first `inside` are in the matrix, and the nth is in L if n * slope <= below.
    const int inside = max(row, column) < out.rows ? out.rows - (w.down ? row : column) : 0;
    const int below = row - column, slope = w.across - w.down, stride = w.down * LINE(slab) + w.across;
    const Number* const from = row_at(row) + column;
    i64 at = place(out, row, column);
    _Pragma("unroll 8") for (int n = 0; n < 32; n++, at += step) {
        if (n < inside) put(base, at, n * slope <= below ? from[n * stride] : real_number(0));
    }
}

#if TENSOR_CORES
// Subtracts the earlier columns from the slab's part of the panel, in shared memory.
DEVICE void update_slab(int slab, int left, int padded) {
    // Fragments' neighbouring rows are taken four apart, so that they fall in different banks.
    const int line = THREAD % 32 / 8 + THREAD / 4 % 2 * 4, term = THREAD % 4;
    const Run* const of_panel = (const Run*)row_at(left + line) + term;
    Number* rows[4];
    UNROLL for (int n = 0; n < 4; n++) rows[n] = row_at(min(32 * slab + 8 * n + line, padded - 1));
    f64 sums[2][4] = {};
    _Pragma("unroll 2") for (int k = 0; k < left / RUN; k += 4) {
        const Run b = of_panel[k];
        UNROLL for (int half = 0; half < 2; half++) {
            const Run upper = ((const Run*)rows[2 * half])[k + term];
            const Run lower = ((const Run*)rows[2 * half + 1])[k + term];
            mma(sums[half], {upper.at[0], lower.at[0], upper.at[1], lower.at[1]}, b.at[0], b.at[1]);
        }
    }
    UNROLL for (int n = 0; n < 4; n++) if (32 * slab + 8 * n + line < padded) {
        UNROLL for (int j = 0; j < 2; j++) rows[n][left + term + 4 * j] -= sums[n / 2][n % 2 * 2 + j];
    }
    __syncwarp();
}
#endif

// A row's part of the panel from column `left`, less what the earlier columns take from it.
DEVICE void update_panel(Number (&panel)[PANEL], const Number* own, int left, int padded) {
    UNROLL for (int j = 0; j < PANEL; j++) panel[j] = real_number(0);
#if TENSOR_CORES
    update_slab(THREAD / 32, left, padded);
#else
    const Number* const diagonal_rows = row_at(left);
    _Pragma("unroll 2") for (int k = 0; k < left; k += RUN) {
        const Run known = *(const Run*)(own + k);
        UNROLL for (int j = 0; j < PANEL; j++) {
            const Run other = *(const Run*)(diagonal_rows + j * LINE(left / 32) + k);
            UNROLL for (int n = 0; n < RUN; n++) {
                panel[j] = fused(negated(known.at[n]), conjugated(other.at[n], true), panel[j]);
            }
        }
    }
#endif
    UNROLL for (int j = 0; j < PANEL; j += RUN) {
        const Run given = *(const Run*)(own + left + j);
        UNROLL for (int n = 0; n < RUN; n++) panel[j + n] = plus(given.at[n], panel[j + n]);
    }
}

// Each thread factors the diagonal block for itself, which is quicker than waiting for others, and finishes its own
// row beside it. Returns false if a pivot is not positive, which leaves a NaN.
DEVICE bool factor_panel(Number (&panel)[PANEL], const Run* diagonal_block, int left) {
    Number block[PANEL][PANEL];
    UNROLL for (int i = 0; i < PANEL; i++) UNROLL for (int j = 0; j <= i; j += RUN) {
        const Run given = diagonal_block[(i * PANEL + j) / RUN];
        UNROLL for (int n = 0; n < RUN; n++) block[i][j + n] = given.at[n];
    }
    Real root = 0;
    UNROLL for (int k = 0; k < PANEL; k++) {
        const Real square = real_part(block[k][k]), inverse = rsqrt(square);
        root = root_of(square, inverse);
        UNROLL for (int i = k + 1; i < PANEL; i++) block[i][k] = divided(block[i][k], root, inverse);
        panel[k] = THREAD == left + k ? real_number(root) : divided(panel[k], root, inverse);
        UNROLL for (int j = k + 1; j < PANEL; j++) {
            const Number factor = negated(conjugated(block[j][k], true));
            UNROLL for (int i = j; i < PANEL; i++) block[i][j] = fused(block[i][k], factor, block[i][j]);
            panel[j] = fused(panel[k], factor, panel[j]);
        }
    }
    return root > 0;
}

DEVICE void store_panel(const Number (&panel)[PANEL], Number* to) {
    UNROLL for (int j = 0; j < PANEL; j += RUN) {
        Run finished;
        UNROLL for (int n = 0; n < RUN; n++) finished.at[n] = panel[j + n];
        *(Run*)(to + j) = finished;
    }
}

KERNEL(THREADS) void potrf_medium(const u8* a_base, u8* out_base, u8* status, u32*, const Arguments p) {
    SHARED Run diagonal_block[PANEL * PANEL / RUN];
    const int order = p.a.rows, padded = (order + PANEL - 1) / PANEL * PANEL, slab = THREAD / 32;
    load_triangle(a_base, in_batch(p.a, GROUP), padded);
    BARRIER();
    // Spare lanes run with their warp, so they read the last row.
    const bool has_row = THREAD < padded;
    Number* const own = row_at(min(THREAD, padded - 1));
    if (has_row) own[THREAD] = real_number(THREAD < order ? real_part(own[THREAD]) + (Real)p.jitter : 1);
    BARRIER();
    const Matrix out = in_batch(p.out, GROUP);
    int stored = 0;
    ROLLED for (int left = 0; left < order; left += PANEL) {
        Number panel[PANEL];
        if (slab >= left / 32) update_panel(panel, own, left, padded);
        if (THREAD / PANEL == left / PANEL) store_panel(panel, (Number*)diagonal_block + THREAD % PANEL * PANEL);
        BARRIER();
        if (slab >= left / 32) {
            if (!factor_panel(panel, diagonal_block, left)) *status = 1;
            if (has_row && THREAD >= left) store_panel(panel, own + left);
        } else if (stored < order) {  // a finished slab is written while the others work
            store_block(out_base, out, slab, stored);
            stored += 32;
        }
        BARRIER();
    }
    ROLLED for (; stored < order; stored += 32) store_block(out_base, out, slab, stored);
}
