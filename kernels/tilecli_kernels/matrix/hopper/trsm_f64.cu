// a x = alpha b for a lower triangular a, in one launch. b and x are given transposed, and have the same strides.
// If INVERTING, b is the identity, and the zeros above its diagonal cost nothing.
//
// A thread block takes one tile of x. It subtracts the rows above as the blocks that solve them report them, then goes
// down its own triangle 16 rows at a time.

typedef struct { Matrix a, b, x; Epilogue epilogue; i64 chains; } Arguments;

// `counters` starts as zeros: the blocks that have started, then each chain's finished rows. One block needs none.
extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS)
void trsm_f64(
    const u8* a_base, const u8* b_base, u8* x_base, u8* status, u32* counters, const __grid_constant__ Arguments p
) {
    __shared__ __align__(16) Number reciprocals[TILE_K];
    __shared__ u32 ticket;
    const int order = p.a.rows;
    if (THREAD == 0) ticket = order > ROWS ? atomicAdd(counters, 1) : GROUP;
    __syncthreads();
    const u32 strips = (p.x.rows + COLUMNS - 1) / COLUMNS, chain = ticket % (u32)p.chains;
    const int top = ticket / (u32)p.chains * ROWS, bottom = min(top + ROWS, order), left = chain % strips * COLUMNS;
    const Number *const a = first_of(a_base, p.a, chain / strips), *const b = first_of(b_base, p.b, chain / strips);
    const Number* const x = first_of(x_base, p.x, chain / strips);
    u32* const finished_rows = counters + 1 + chain;
    if (INVERTING && bottom <= left) return write_zeros(stage_of(0), (u8*)x, p.x, left, top);
    const int begin = INVERTING ? min(left, top) : 0;

    int known_rows = 0;
    const auto await_row = [&](int row) {
        if (row < top) await_progress(finished_rows, known_rows, row);
    };
    const auto loads = [&](int k) -> Loads<> {
        Stage& stage = stage_of(k);
        const BTile::Load from_x = stage.b.load(k < top ? x : b, p.x, left, k, INVERTING ? top : bottom);
        return {stage.a.load(a, p.a, top, k, bottom), from_x};
    };
    if (begin < top) await_row(min(begin + AHEAD, top) - 1);
    __syncthreads();
    ROLLED for (int k = begin; k < begin + AHEAD; k += TILE_K) loads(k).start();

    Sums sums = {};
    ROLLED for (int k = begin; k < top; k += TILE_K) {
        await_row(k + AHEAD);
        await_stage();
        add_stage(sums, stage_of(k), loads(k + AHEAD));
    }

    const Number alpha = number(p.epilogue.alpha[0], p.epilogue.alpha[1]);
    ROLLED for (int k = top; k < bottom; k += TILE_K) {
        Stage& stage = stage_of(k);
        const int first = k - top;
        await_stage();
        stage_rows(sums, stage, first, [&](Number sum, int line, int term) {
            const Number given =
                INVERTING ? real_number(left + line == k + term) : scaled(alpha, stage.b.at(line, term));
            return plus(given, negated(sum));
        });
        prepare_pivots(stage, first, p.a.reach < 0 ? 0 : order - k, reciprocals);
        __syncthreads();
        if (THREAD < COLUMNS) substitute(&stage.a.at(first, 0), reciprocals, &stage.b.at(THREAD, 0), status);
        if (INVERTING && THREAD < COLUMNS && !is_finite(magnitude(stage.b.at(THREAD, TILE_K - 1)))) *status = 1;
        if (bottom < order && k > top && first % (2 * TILE_K) == 0) report_progress(finished_rows, k);
        if (k + AHEAD < bottom) loads(k + AHEAD).start();
        else commit_loads();
        __syncthreads();
        write_stage(stage, (u8*)x, p.x, left, k, [](int column, int row) { return !INVERTING || column <= row; });
        UNROLL for (int term = 0; term < TILE_K; term += 8) {
            add_terms(sums, stage, term, first + 16, AsStored(), Nothing());
        }
    }
    __syncthreads();
    if (bottom < order) report_progress(finished_rows, bottom);
}
