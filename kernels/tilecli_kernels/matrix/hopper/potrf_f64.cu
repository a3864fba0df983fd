// The Cholesky factors of a batch of matrices, of any order, in one launch.
//
// A thread block takes one square tile of L, column by column of tiles. It is left-looking: it subtracts the columns
// before its own as other blocks report them. A tile on the diagonal is then factored, and one below it solved with
// that, 16 columns at a time, so each starts on a panel as soon as the one that it needs is out.
//
// The sums are the tile transposed: their rows are L's columns from `top`, and their columns L's rows from `left`.

typedef struct { Matrix a, out; i64 batch; f64 jitter; } Arguments;

// The negated tile of a, which is continued past its order by the identity. Its `diagonal` is kept apart, as a pivot
// would absorb small terms that were taken from it one by one.
DEVICE void start_sums(Sums& sums, Real* diagonal, const u8* a_base, const Matrix& a, Real jitter, int top, int left) {
    UNROLL for (int i = 0; i < TALL; i++) UNROLL for (int j = 0; j < WIDE; j++) UNROLL for (int n = 0; n < 4; n++) {
        const int column = top + FRAGMENT_TOP(i) + LANE_ROW + n / 2 * 8;
        const int row = left + FRAGMENT_LEFT(j) + LANE_COLUMN + n % 2;
        Number value = real_number(0);
        if (row < a.rows && column <= row) value = conjugated(get(PORT_A, a_base, place(a, row, column)), a.conjugated);
        if (row == column) diagonal[row - left] = row < a.rows ? real_part(value) + jitter : 1, value = real_number(0);
        UNROLL for (int part = 0; part < PARTS; part++) sums[i][j][part][n] = -part_of(value, part);
    }
}

// Factors the panel in a stage's b, whose diagonal block is at line `first`, into the stage's a. Each warp factors
// that block for itself in half of its lanes, beside 16 other lines in the rest.
DEVICE void factor_panel(Stage& stage, int first, u8* status) {
    const int lane = THREAD % 32, line = lane < TILE_K ? first + lane : WARP * TILE_K + lane - TILE_K;
    Number row[1][TILE_K];
    UNROLL for (int term = 0; term < TILE_K; term++) row[0][term] = stage.b.at(line, term);
    __syncthreads();
    if (WARP * TILE_K < first) return;
    if (!factor_rows(row, 32)) *status = 1;
    if ((lane < TILE_K) != (WARP * TILE_K == first)) return;
    UNROLL for (int term = 0; term < TILE_K; term++) stage.a.at(line, term) = stage.b.at(line, term) = row[0][term];
}

// `counters` starts as zeros: the blocks that have started, then the finished columns of each row of tiles.
extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS)
void potrf_f64(const u8* a_base, u8* out_base, u8* status, u32* counters, const __grid_constant__ Arguments p) {
    static_assert(ROWS == COLUMNS && THREADS == 2 * ROWS, "each warp takes 16 lines of a square tile's panel");
    __shared__ __align__(16) Number reciprocals[TILE_K];
    __shared__ Real diagonal[ROWS];
    __shared__ u32 ticket;
    const int order = p.out.rows, tiles = (order + ROWS - 1) / ROWS;
    if (THREAD == 0) ticket = tiles > 1 ? atomicAdd(counters, 1) : GROUP;
    __syncthreads();
    // Counted from the end, the columns of tiles have 1, 2, 3 and so on.
    const u32 index = ticket % (u32)p.batch, from_end = tiles * (tiles + 1) / 2 - 1 - ticket / (u32)p.batch;
    const int later = (sqrt(8.0 * from_end + 1) - 1) / 2;
    const int top = (tiles - 1 - later) * ROWS, left = (tiles - 1 - (from_end - later * (later + 1) / 2)) * ROWS;
    const Number* const out = first_of(out_base, p.out, index);
    u32 *const of_diagonal = counters + 1 + index * tiles + top / ROWS,
        *const of_own = of_diagonal + (left - top) / ROWS;

    Sums sums;
    start_sums(sums, diagonal, a_base, in_batch(p.a, index), p.jitter, top, left);
    int known_of_diagonal = 0, known_of_own = 0;
    const auto await_column = [&](int column) {
        if (column >= top) return;
        await_progress(of_own, known_of_own, column);
        if (left > top) await_progress(of_diagonal, known_of_diagonal, column);
    };
    const auto loads = [&](int k) -> Loads<> {
        return {stage_of(k).a.load(out, p.out, top, k, top), stage_of(k).b.load(out, p.out, left, k, top)};
    };
    if (top) {
        await_column(AHEAD - 1);
        __syncthreads();
        ROLLED for (int k = 0; k < AHEAD; k += TILE_K) loads(k).start();
        ROLLED for (int k = 0; k < top; k += TILE_K) {
            await_column(k + AHEAD);
            await_stage();
            add_stage(sums, stage_of(k), loads(k + AHEAD));
        }
        asm volatile("cp.async.wait_all;" ::: "memory");
        __syncthreads();
    }

    ROLLED for (int k = top; k < min(top + ROWS, order); k += TILE_K) {
        Stage& stage = stage_of(k);
        const int first = k - top;
        stage_rows(sums, stage, first, [&](Number sum, int line, int term) {
            return plus(real_number(left + line == k + term ? diagonal[line] : 0), negated(sum));
        });
        if (left > top) await_progress(of_diagonal, known_of_diagonal, k);
        __syncthreads();
        if (left > top) {
            stage.a.load(out, p.out, top, k, top + ROWS).start();
            asm volatile("cp.async.wait_all;" ::: "memory");
            __syncthreads();
            prepare_pivots(stage, first, TILE_K, reciprocals);
            __syncthreads();
            if (THREAD < COLUMNS) substitute(&stage.a.at(first, 0), reciprocals, &stage.b.at(THREAD, 0), status);
        } else {
            factor_panel(stage, first, status);
        }
        __syncthreads();
        write_stage(stage, (u8*)out, p.out, left, k, [](int row, int column) { return column <= row; });
        if (tiles > 1) {
            __syncthreads();
            report_progress(of_own, k + TILE_K);
        }
        UNROLL for (int term = 0; term < TILE_K; term += 8) {
            add_terms(sums, stage, term, first + 16, AsStored(), Nothing());
        }
    }
    if (left > top) write_zeros(stage_of(0), (u8*)out, p.out, top, left);
}
