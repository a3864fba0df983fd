// a x = alpha b for a lower triangular a, in one launch. b and x are given transposed, and run the same way.
//
// A group takes one tile of x. It subtracts the rows above as the groups that solve them report them, then goes down
// its own triangle 16 rows at a time. It draws its tile from a counter, so the groups that it waits for have started.

typedef struct { Matrix a, b, x; Finish finish; i64 chains; } Arguments;

// `counters` starts as zeros: the groups that have started, then each chain's finished rows. One block needs none.
extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_GROUPS)
void solve_doubles(const u8* a_base, const u8* b_base, u8* x_base, u8* alarm, u32* counters, const __grid_constant__ Arguments p) {
    extern __shared__ Stage ring[];
    __shared__ __align__(16) Number reciprocals[DEPTH];
    __shared__ u32 ticket;
    const int order = p.a.rows;
    if (THREAD == 0) ticket = order > ROWS ? atomicAdd(counters, 1) : GROUP;
    __syncthreads();
    const u32 strips = (p.x.rows + COLUMNS - 1) / COLUMNS, chain = ticket % (u32)p.chains;
    const int top = ticket / (u32)p.chains * ROWS, bottom = min(top + ROWS, order), left = chain % strips * COLUMNS;
    const Matrix a = in_batch(p.a, chain / strips), b = in_batch(p.b, chain / strips), x = in_batch(p.x, chain / strips);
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
    const auto load = [&](int k) {
        Stage& stage = ring[(u32)k / DEPTH % STAGES];
        if (k < bottom) {
            stage.a.load<false>(a_base, a, top, k);
            if (k < top) stage.b.load<false>(x_base, x, left, k);
            else stage.b.load<false>(b_base, b, left, k);
        }
        commit_loads();
    };
    constexpr int AHEAD = (STAGES - 1) * DEPTH;
    await_row(min(AHEAD, max(top, 1)) - 1);
    __syncthreads();
    ROLLED for (int k = 0; k < AHEAD; k += DEPTH) load(k);

    Sums sums = {};
    ROLLED for (int k = 0; k < top; k += DEPTH) {
        Stage& stage = ring[(u32)k / DEPTH % STAGES];
        await_row(k + AHEAD);
        await_stage();
        add_terms(sums, stage, 0, 0);
        load(k + AHEAD);
        add_terms(sums, stage, 8, 0);
    }

    ROLLED for (int k = top; k < bottom; k += DEPTH) {
        Stage& stage = ring[(u32)k / DEPTH % STAGES];
        const int first = k - top;
        await_stage();
        UNROLL for (int i = 0; i < TALL; i++) if (FRAGMENT_TOP(i) == first) {
            UNROLL for (int j = 0; j < WIDE; j++) UNROLL for (int n = 0; n < 4; n++) {
                Number& rest = stage.b.at(FRAGMENT_LEFT(j) + LANE_COLUMN + n % 2, LANE_ROW + n / 2 * 8);
                rest = fma(p.finish.alpha[0], rest, -(Real)sums[i][j][n]);
            }
        }
        // A warp that is not busy with the sums, if there is one.
        const int row = THREAD - (first / 16 + 1) % WARPS_DOWN * WARPS_ACROSS * 32;
        if (row >= 0 && row < DEPTH) {
            Number& pivot = stage.a.at(first + row, row);
            if (a.reach < 0 || k + row >= order) pivot = 1;
            reciprocals[row] = reciprocal(pivot);
        }
        __syncthreads();
        if (THREAD < COLUMNS) substitute(&stage.a.at(first, 0), reciprocals, &stage.b.at(THREAD, 0), alarm);
        if (k > top) report_rows(k);
        __syncthreads();
        const Walk w = BTile::own_walk();
        UNROLL for (int n = 0; n < BTile::count; n++) {
            const int column = w.row + n * w.down, term = w.column + n * w.across;
            if (left + column < x.rows && k + term < order) put(x_base, place(x, left + column, k + term), stage.b.at(column, term));
        }
        UNROLL for (int term = 0; term < DEPTH; term += 8) add_terms(sums, stage, term, first + 16);
        load(k + AHEAD);
    }
    __syncthreads();
    report_rows(bottom);
}
