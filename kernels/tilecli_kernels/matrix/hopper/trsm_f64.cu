// a x = alpha b for a lower triangular a, in one launch. b and x are given transposed, and have the same strides.
//
// A group takes one tile of x. It subtracts the rows above as the groups that solve them report them, then goes down
// its own triangle 16 rows at a time. It draws its tile from a counter, so the groups that it waits for have started.

typedef struct { Matrix a, b, x; Epilogue epilogue; i64 chains; } Arguments;

// `counters` starts as zeros: the groups that have started, then each chain's finished rows. One block needs none.
extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_GROUPS)
void trsm_f64(
    const u8* a_base, const u8* b_base, u8* x_base, u8* status, u32* counters, const __grid_constant__ Arguments p
) {
    __shared__ __align__(16) Number reciprocals[DEPTH];
    __shared__ u32 ticket;
    const int order = p.a.rows;
    if (THREAD == 0) ticket = order > ROWS ? atomicAdd(counters, 1) : GROUP;
    __syncthreads();
    const u32 strips = (p.x.rows + COLUMNS - 1) / COLUMNS, chain = ticket % (u32)p.chains;
    const int top = ticket / (u32)p.chains * ROWS, bottom = min(top + ROWS, order), left = chain % strips * COLUMNS;
    const Number *const a = first_of(a_base, p.a, chain / strips), *const b = first_of(b_base, p.b, chain / strips);
    const Number* const x = first_of(x_base, p.x, chain / strips);
    u32* const finished_rows = counters + 1 + chain;

    int known_rows = 0;
    const auto await_row = [&](int row) {
        if (THREAD == 0 && row < top) while (row >= known_rows) {
            asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(known_rows) : "l"(finished_rows) : "memory");
        }
    };
    const auto report_rows = [&](int count) {
        if (THREAD == THREADS - 1 && bottom < order) {
            asm volatile("st.release.gpu.global.s32 [%0], %1;" :: "l"(finished_rows), "r"(count) : "memory");
        }
    };
    const auto loads = [&](int k) -> Loads<> {
        return {stage_of(k).a.load(a, p.a, top, k, bottom), stage_of(k).b.load(k < top ? x : b, p.x, left, k, bottom)};
    };
    await_row(min(AHEAD, max(top, 1)) - 1);
    __syncthreads();
    ROLLED for (int k = 0; k < AHEAD; k += DEPTH) loads(k).start();

    Sums sums = {};
    ROLLED for (int k = 0; k < top; k += DEPTH) {
        await_row(k + AHEAD);
        await_stage();
        add_stage(sums, stage_of(k), loads(k + AHEAD));
    }

    const Number alpha = number(p.epilogue.alpha[0], p.epilogue.alpha[1]);
    const Walk w = walk(B_ALONG_DEPTH, COLUMNS, DEPTH, THREAD, THREADS);
    ROLLED for (int k = top; k < bottom; k += DEPTH) {
        Stage& stage = stage_of(k);
        const int first = k - top;
        await_stage();
        UNROLL for (int i = 0; i < TALL; i++) if (FRAGMENT_TOP(i) == first) {
            const auto own = [&](int n) -> Number& {
                return stage.b.at(FRAGMENT_LEFT(n / 4) + LANE_COLUMN + n % 2, LANE_ROW + n / 2 % 2 * 8);
            };
            Number rest[4 * WIDE];
            UNROLL for (int n = 0; n < 4 * WIDE; n++) {
                rest[n] = plus(scaled(alpha, own(n)), negated(sum_at(sums, i, n / 4, n % 4)));
            }
            UNROLL for (int n = 0; n < 4 * WIDE; n++) own(n) = rest[n];
        }
        // A warp that is not busy with the sums, if there is one.
        const int row = THREAD - (first / 16 + 1) % WARPS_DOWN * WARPS_ACROSS * 32;
        if (row >= 0 && row < DEPTH) {
            if (A_CONJUGATED) UNROLL for (int term = 0; term < DEPTH; term++) {
                stage.a.at(first + row, term) = conjugated(stage.a.at(first + row, term), true);
            }
            Number& pivot = stage.a.at(first + row, row);
            if (p.a.reach < 0 || k + row >= order) pivot = real_number(1);
            reciprocals[row] = reciprocal(pivot);
        }
        __syncthreads();
        if (THREAD < COLUMNS) substitute(&stage.a.at(first, 0), reciprocals, &stage.b.at(THREAD, 0), status);
        if (k > top && first % (2 * DEPTH) == 0) report_rows(k);
        if (k + AHEAD < bottom) loads(k + AHEAD).start();
        else commit_loads();
        __syncthreads();
        // All are read first, as each store would otherwise wait for its own.
        Number solved[COLUMNS * DEPTH / THREADS];
#define EACH_SOLVED UNROLL for (int n = 0, column = w.row, term = w.column; n < COLUMNS * DEPTH / THREADS; \
    n++, column += w.down, term += w.across)
        EACH_SOLVED solved[n] = stage.b.at(column, term);
        const i64 at = (left + w.row) * p.x.row + (k + w.column) * p.x.column;
        const i64 step = w.down * p.x.row + w.across * p.x.column;
        if (left + COLUMNS <= p.x.rows && k + DEPTH <= order) EACH_SOLVED put((u8*)x, at + n * step, solved[n]);
        else EACH_SOLVED if (left + column < p.x.rows && k + term < order) put((u8*)x, at + n * step, solved[n]);
        UNROLL for (int term = 0; term < DEPTH; term += 8) {
            add_terms(sums, stage, term, first + 16, AsStored(), Nothing());
        }
    }
    __syncthreads();
    report_rows(bottom);
}
