// The Cholesky factors of a batch of matrices whose lower triangle fits in a thread block's shared memory.
//
// A thread has one row, and a warp a slab of 32. They go left-looking through panels of PANEL columns: one warp factors
// the panel's diagonal block, and those below it then substitute. The rows are padded to whole panels.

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

DEVICE void store_slab(u8* base, const Matrix& out, int slab) {
    const Walk w = tile_walk(out, 32, 32);
    const i64 step = w.down * out.row + w.across * out.column;
    ROLLED for (int left = 0; left < out.rows; left += 32) {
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
}

// A row's part of the panel from column `left`, less what the earlier columns take from it.
DEVICE void update_panel(Number (&panel)[PANEL], const Number* own, int left) {
    const Number* const diagonal_rows = row_at(left);
    UNROLL for (int j = 0; j < PANEL; j++) panel[j] = real_number(0);
    _Pragma("unroll 2") for (int k = 0; k < left; k += RUN) {
        const Run known = *(const Run*)(own + k);
        UNROLL for (int j = 0; j < PANEL; j++) {
            const Run other = *(const Run*)(diagonal_rows + j * LINE(left / 32) + k);
            UNROLL for (int n = 0; n < RUN; n++) {
                panel[j] = fused(negated(known.at[n]), conjugated(other.at[n], true), panel[j]);
            }
        }
    }
    UNROLL for (int j = 0; j < PANEL; j += RUN) {
        const Run given = *(const Run*)(own + left + j);
        UNROLL for (int n = 0; n < RUN; n++) panel[j + n] = plus(given.at[n], panel[j + n]);
    }
}

DEVICE void substitute_panel(Number (&panel)[PANEL], int left) {
    UNROLL for (int j = 0; j < PANEL; j++) {
        const Number* const diagonal_row = row_at(left) + j * LINE(left / 32) + left;
        UNROLL for (int k = 0; k < j; k++) {
            panel[j] = fused(negated(panel[k]), conjugated(diagonal_row[k], true), panel[j]);
        }
        const Real root = real_part(diagonal_row[j]);
        panel[j] = divided(panel[j], root, 1 / root);
    }
}

DEVICE void store_panel(const Number (&panel)[PANEL], Number* to) {
    UNROLL for (int j = 0; j < PANEL; j += RUN) {
        Run finished;
        UNROLL for (int n = 0; n < RUN; n++) finished.at[n] = panel[j + n];
        *(Run*)(to + j) = finished;
    }
}

KERNEL(THREADS) void potrf_medium(const u8* a_base, u8* out_base, u8* status, u32*, const Arguments p) {
    const int order = p.a.rows, padded = (order + PANEL - 1) / PANEL * PANEL, slab = THREAD / 32;
    load_triangle(a_base, in_batch(p.a, GROUP), padded);
    BARRIER();
    // Spare lanes must take part in the shuffles, so they read the last row.
    const bool has_row = THREAD < padded;
    Number* const own = row_at(min(THREAD, padded - 1));
    if (has_row) own[THREAD] = real_number(THREAD < order ? real_part(own[THREAD]) + (Real)p.jitter : 1);
    BARRIER();
    ROLLED for (int left = 0; left < order; left += PANEL) {
        Number panel[PANEL];
        if (slab >= left / 32) update_panel(panel, own, left);
        if (slab == left / 32) {
            if (!factor_rows(panel, 32, left % 32)) *status = 1;
            __syncwarp();
            if (has_row && THREAD >= left) store_panel(panel, own + left);
        }
        BARRIER();
        if (slab > left / 32 && has_row) substitute_panel(panel, left), store_panel(panel, own + left);
        BARRIER();
    }
    store_slab(out_base, in_batch(p.out, GROUP), slab);
}
