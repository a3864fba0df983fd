// Sums of real or complex products on Hopper's f64 tensor cores, which outrun its f32 units as well as its f64 ones.
//
// A thread block sums ROWS x COLUMNS results, 16 terms at a time, from a pipeline of STAGES tiles of each factor. Both
// factors are given as (lines, K): a's rows and b's columns. A warp keeps TALL x WIDE fragments of 16 x 8 sums. Its
// rows interleave with the other warps', so that they share a triangle evenly.

#define TILE_K 16
#define AHEAD ((STAGES - 1) * TILE_K)
#define TALL (ROWS / 16 / WARPS_DOWN)
#define WIDE (COLUMNS / 8 / WARPS_ACROSS)
#define WARP (THREAD / 32)
#define FRAGMENT_TOP(i) (((i) * WARPS_DOWN + WARP / WARPS_ACROSS) * 16)
#define FRAGMENT_LEFT(j) ((WARP % WARPS_ACROSS * WIDE + (j)) * 8)
// Within a fragment, a thread has columns LANE_COLUMN and the next of rows LANE_ROW and LANE_ROW + 8.
#define LANE_ROW (THREAD % 32 / 4)
#define LANE_COLUMN (THREAD % 4 * 2)

// Copies go through the L1 cache, which saves a solve a sixth, as its thread blocks all ask for the same lines at once.
template <int BYTES> DEVICE void copy(u32 to, const Number* from, bool inside) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;"
        :: "r"(to), "l"(from), "r"(inside ? BYTES : 0), "n"(BYTES));
}

// A tile runs the way its matrix does, padded so that a fragment's elements fall in different banks. It is copied
// |RUN| elements at a time; RUN is negative where those lie backwards.
template <int LINES, bool K_MAJOR, int RUN> struct Tile {
    static constexpr int inner = K_MAJOR ? TILE_K : LINES, outer = K_MAJOR ? LINES : TILE_K;
    static constexpr int inner_step = RUN < 0 ? -1 : 1;
    static constexpr int outer_step = inner + (K_MAJOR ? 4 : 32 / (int)sizeof(Number));
    static constexpr int line_step = K_MAJOR ? outer_step : inner_step;
    static constexpr int term_step = K_MAJOR ? inner_step : outer_step;
    static constexpr int run = RUN * inner_step, stride = THREADS * run / inner, copies = (outer + stride - 1) / stride;
    Number elements[outer * outer_step];

    __device__ Number& at(int line, int term) {
        return elements[(RUN < 0) * (inner - 1) + line * line_step + term * term_step];
    }

    // One thread's copies. Those outside [begin, end) write zeros.
    struct Load {
        const Number* from;
        i64 step;
        u32 to;
        int begin, end;

        // Starts one of `shares` equal shares of them.
        __device__ void start(int share = 0, int shares = 1) const {
            if (stride > outer && THREAD >= outer * inner / run) return;
            UNROLL for (int n = 0; n < copies; n++) if (n * shares / copies == share) {
                const bool inside = n * stride >= begin && n * stride < end;
                copy<run * sizeof(Number)>(to + n * stride * outer_step * sizeof(Number), from + n * step, inside);
            }
        }
    };

    // Plans the copies of terms up to `k_end`, leaving out the lines of a triangle that end before these terms.
    __device__ Load load(const Number* first, const Matrix& m, int first_line, int first_term, int k_end) {
        const int along = THREAD % (inner / run) * run + (RUN < 0) * (run - 1), across = THREAD / (inner / run);
        const int own_line = K_MAJOR ? across : along, own_term = K_MAJOR ? along : across;
        const int line = first_line + own_line, term = first_term + own_term;
        const int idle = m.reach <= 0 ? first_term - line : 0;
        return {
            first + line * m.row + own_term * m.column + first_term * m.column,
            stride * (K_MAJOR ? m.row : m.column),
            (u32)__cvta_generic_to_shared(&at(own_line, own_term)),
            K_MAJOR ? idle : 0,
            K_MAJOR ? (term < k_end ? m.rows - line : 0) : (line < m.rows && idle <= 0 ? k_end - term : 0),
        };
    }
};

typedef Tile<ROWS, A_K_MAJOR, A_RUN> ATile;
typedef Tile<COLUMNS, B_K_MAJOR, B_RUN> BTile;
struct __align__(16) Stage { ATile a; BTile b; };
typedef f64 Sums[TALL][WIDE][PARTS][4];

DEVICE Number sum_at(const Sums& sums, int i, int j, int n) {
    return number(sums[i][j][0][n], sums[i][j][PARTS - 1][n]);
}

DEVICE void commit_loads() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <typename ALoad = ATile::Load> struct Loads {
    ALoad a;
    BTile::Load b;

    __device__ void start() const { a.start(), b.start(), commit_loads(); }
};

DEVICE const Number* first_of(const u8* base, const Matrix& m, u32 index) {
    return (const Number*)base + m.start + index * m.batch;
}

DEVICE Stage& stage_of(int k) {
    extern __shared__ Stage stages[];
    return stages[(u32)k / TILE_K % STAGES];
}

// After this the oldest stage is whole, and the one before it is free.
DEVICE void await_stage() {
    asm volatile("cp.async.wait_group %0;" :: "n"(STAGES - 2) : "memory");
    __syncthreads();
}

// Adds eight terms, for the fragments from `first_row` down. `factor(value, row, term)` gives what stands for an
// element of a, and `between(n)` runs after the nth row of fragments.
template <typename Factor, typename Between>
DEVICE void add_terms(Sums& sums, Stage& stage, int first_term, int first_row, Factor factor, Between between) {
    const int k = first_term + THREAD % 4;
    f64 b[PARTS][WIDE][2];
    UNROLL for (int j = 0; j < WIDE; j++) UNROLL for (int n = 0; n < 2; n++) {
        const Number value = conjugated(stage.b.at(FRAGMENT_LEFT(j) + LANE_ROW, k + 4 * n), B_CONJUGATED);
        UNROLL for (int part = 0; part < PARTS; part++) b[part][j][n] = part_of(value, part);
    }
    // It goes upwards, so that a branch skips the rest: a predicated product takes as long as a real one.
    UNROLL for (int i = TALL - 1; i >= 0; i--) {
        if (first_row > 0 && FRAGMENT_TOP(i) < first_row) break;
        f64 a[PARTS][4];
        UNROLL for (int n = 0; n < 4; n++) {
            const int row = FRAGMENT_TOP(i) + LANE_ROW + n % 2 * 8, term = k + n / 2 * 4;
            const Number value = conjugated(factor(stage.a.at(row, term), row, term), A_CONJUGATED);
            UNROLL for (int part = 0; part < PARTS; part++) a[part][n] = part_of(value, part);
        }
        UNROLL for (int j = 0; j < WIDE; j++) UNROLL for (int part = 0; part < PARTS; part++) {
            mma(sums[i][j][part], a[0], b[part][j][0], b[part][j][1]);
        }
#if PARTS == 2
        UNROLL for (int j = 0; j < WIDE; j++) {
            mma(sums[i][j][0], a[1], -b[1][j][0], -b[1][j][1]);
            mma(sums[i][j][1], a[1], b[0][j][0], b[0][j][1]);
        }
#endif
        between(TALL - 1 - i);
    }
}

struct AsStored { __device__ Number operator()(Number value, int, int) const { return value; } };
struct Nothing { __device__ void operator()(int) const {} };

// Adds a whole stage. The next loads start a few at a time: in a burst they would hold up the reads of fragments.
template <typename ALoad> DEVICE void add_stage(Sums& sums, Stage& stage, const Loads<ALoad>& next) {
    add_terms(sums, stage, 0, 0, AsStored(), [&](int i) { next.a.start(i, TALL); });
    add_terms(sums, stage, 8, 0, AsStored(), [&](int i) { next.b.start(i, TALL); });
    commit_loads();
}
