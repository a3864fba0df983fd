// The Cholesky factors of a batch of matrices, a warp to each, so that nothing waits at a barrier.
//
// It goes left-looking through PANELS panels of 8 columns. The f64 tensor cores subtract the earlier columns from a
// panel, and each lane then finishes some of its rows. Rows past the matrix hold junk, which no other row depends on.

typedef struct { Matrix a, out; i64 batch; f64 jitter; } Arguments;

#define PANEL 8
// A slab is four blocks of 8 x 8, and so has a row for each lane.
#define SLABS ((PANELS + 3) / 4)
// In a tensor core's fragment, a lane has a pair of neighbours from one row of each block.
#define LANE_ROW (THREAD / 4)
#define LANE_COLUMN (THREAD % 4 * 2)

template <int LENGTH> struct __align__(LENGTH * sizeof(Number) < 16 ? 8 : 16) Run { Number at[LENGTH]; };
typedef Run<2> Pair;

// A block is swizzled, so that neither a fragment's pairs nor the runs of its rows meet in a bank.
struct __align__(16) Block {
    Number elements[PANEL * PANEL];

    __device__ Number& at(int row, int column) {
        const int first = column / RUN * RUN;
        return elements[first * PANEL + (row ^ first) * RUN + column % RUN];
    }
    __device__ Pair& own_pair() { return (Pair&)at(LANE_ROW, LANE_COLUMN); }
};

// Where each block of L lies in shared memory, in bytes, by its column and then its row.
__constant__ u32 places[PANELS][PANELS + 4 * SLABS] = PLACES;

DEVICE Block& block_at(int i, int k) {
    extern __shared__ __align__(16) u8 memory[];
    return *(Block*)(memory + places[k][i]);
}

// Starts the loads of a's panel `j`, as fragments from its diagonal block down.
DEVICE void fetch_panel(Pair (&held)[SLABS][4], const u8* base, const Matrix& a, int j) {
    const int last = a.rows - 1, row = min(PANEL * j + LANE_ROW, last), column = min(PANEL * j + LANE_COLUMN, last);
    const i64 across = column < last ? a.column : 0;
    i64 at = place(a, row, column);
    UNROLL for (int slab = 0; slab < SLABS; slab++) {
        if (j + 4 * slab >= PANELS) break;
        UNROLL for (int n = 0; n < 4; n++) {
            held[slab][n] = {get(PORT_A, base, at), get(PORT_A, base, at + across)};
            if (PANEL * (4 * slab + n + 1) <= last - row) at += PANEL * a.row;
        }
    }
}

// Adds two blocks, one above the other, times the conjugate transpose of a third.
DEVICE void add_blocks(f64 (&sums)[PARTS][4], Pair upper, Pair lower, Pair other) {
    UNROLL for (int x = 0; x < PARTS; x++) {
        const auto part = [&](Number value) -> f64 { return part_of(value, x); };
        const f64 a[4] = {part(upper.at[0]), part(lower.at[0]), part(upper.at[1]), part(lower.at[1])};
        UNROLL for (int y = 0; y < PARTS; y++) {
            const auto b = [&](int m) -> f64 { return x < y ? -part_of(other.at[m], y) : part_of(other.at[m], y); };
            mma(sums[x ^ y], a, b(0), b(1));
        }
    }
}

// Stores the slab of panel `j` that starts at block `top`, as what is `given` less the earlier columns' part.
DEVICE void update_slab(const Pair (&given)[4], int top, int j) {
    f64 sums[2][PARTS][4] = {};
    _Pragma("unroll 2") for (int k = 0; k < j; k++) {
        const Pair other = block_at(j, k).own_pair();
        UNROLL for (int n = 0; n < 4; n += 2) {
            add_blocks(sums[n / 2], block_at(top + n, k).own_pair(), block_at(top + n + 1, k).own_pair(), other);
        }
    }
    UNROLL for (int n = 0; n < 4; n++) {
        Pair rest;
        UNROLL for (int m = 0; m < 2; m++) {
            const auto part = [&](int x) -> Real { return sums[n / 2][x][n % 2 * 2 + m]; };
            rest.at[m] = plus(given[n].at[m], negated(number(part(0), part(PARTS - 1))));
        }
        if (top + n < PANELS) block_at(top + n, j).own_pair() = rest;
    }
}

// Factors panel `j`, which has at most COUNT slabs.
template <int COUNT> DEVICE void factor_panel(int j) {
    constexpr int fewer = (COUNT + 1) / 2;
    if constexpr (COUNT > 1) if (PANELS - j <= 4 * fewer) return factor_panel<fewer>(j);
    const int first = j + THREAD / PANEL;
    const auto run = [&](int n, int k) -> Run<RUN>& {
        return (Run<RUN>&)block_at(first + 4 * n, j).at(THREAD % PANEL, k);
    };
    Number rows[COUNT][PANEL];
    UNROLL for (int n = 0; n < COUNT; n++) UNROLL for (int k = 0; k < PANEL; k += RUN) {
        const Run<RUN> given = run(n, k);
        UNROLL for (int m = 0; m < RUN; m++) rows[n][k + m] = given.at[m];
    }
    __syncwarp();
    factor_rows(rows, 32);
    UNROLL for (int n = 0; n < COUNT; n++) UNROLL for (int k = 0; k < PANEL; k += RUN) {
        Run<RUN> done;
        UNROLL for (int m = 0; m < RUN; m++) done.at[m] = n > 0 || k + m <= THREAD ? rows[n][k + m] : real_number(0);
        if (first + 4 * n < PANELS) run(n, k) = done;
    }
}

// Panel `j` completes both 8 rows and 8 columns of the result. This writes whichever of them are contiguous.
template <bool BY_ROWS> DEVICE void write_lines(u8* base, const Matrix& out, int j) {
    const i64 between = BY_ROWS ? out.row : out.column, along = BY_ROWS ? out.column : out.row;
    const int lines = out.rows - PANEL * j, own = THREAD % PANEL;
    UNROLL for (int slab = 0; slab < SLABS; slab++) {
        const int other = 4 * slab + THREAD / PANEL, i = BY_ROWS ? j : other, k = BY_ROWS ? other : j;
        Number values[PANEL] = {};
        if (k <= i) UNROLL for (int n = 0; n < PANEL; n++) {
            values[n] = BY_ROWS ? block_at(i, k).at(n, own) : block_at(i, k).at(own, n);
        }
        u8* to = base + (out.start + PANEL * j * between + (32 * slab + THREAD) * along) * sizeof(Number);
        UNROLL for (int n = 0; n < PANEL; n++, to += between * sizeof(Number)) {
            SETTLE(to);
            if (n < lines && 32 * slab + THREAD < out.rows) *(Number*)to = values[n];
        }
    }
}

KERNEL(BOUNDS) void potrf_medium(const u8* a_base, u8* out_base, u8* status, u32*, const Arguments p) {
    const Matrix a = in_batch(p.a, GROUP), out = in_batch(p.out, GROUP);
    Pair held[SLABS][4];
    fetch_panel(held, a_base, a, 0);
    ROLLED for (int j = 0; j < PANELS; j++) {
        UNROLL for (int m = 0; m < 2; m++) if (LANE_COLUMN + m == LANE_ROW) {
            held[0][0].at[m] = real_number(real_part(held[0][0].at[m]) + (Real)p.jitter);
        }
        UNROLL for (int slab = 0; slab < SLABS; slab++) {
            if (j + 4 * slab < PANELS) update_slab(held[slab], j + 4 * slab, j);
        }
        fetch_panel(held, a_base, a, j + 1);
        __syncwarp();
        factor_panel<SLABS>(j);
        __syncwarp();
        if (runs_by_rows(out)) write_lines<true>(out_base, out, j);
        else write_lines<false>(out_base, out, j);
        __syncwarp();
    }
    // A pivot that is not positive leaves a NaN, which spreads to the last one.
    const int last = (a.rows - 1) % PANEL;
    if (!(real_part(block_at(PANELS - 1, PANELS - 1).at(last, last)) > 0)) *status = 1;
}
