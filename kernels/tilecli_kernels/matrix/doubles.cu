// Sums of f32 or f64 products on Hopper's f64 tensor cores, which outrun its f32 units as well as its f64 ones.
//
// A group sums ROWS x COLUMNS results, 16 terms at a time, from a ring of STAGES tiles of each factor. Both factors
// are given as (lines, depth): a's rows and b's columns. A warp keeps TALL x WIDE fragments of 16 x 8 sums. Its rows
// interleave with the other warps', so that they share a triangle evenly.

#define DEPTH 16
#define TALL (ROWS / 16 / WARPS_DOWN)
#define WIDE (COLUMNS / 8 / WARPS_ACROSS)
#define WARP (THREAD / 32)
#define FRAGMENT_TOP(i) (((i) * WARPS_DOWN + WARP / WARPS_ACROSS) * 16)
#define FRAGMENT_LEFT(j) ((WARP % WARPS_ACROSS * WIDE + (j)) * 8)
// Within a fragment, a thread has columns LANE_COLUMN and the next of rows LANE_ROW and LANE_ROW + 8.
#define LANE_ROW (THREAD % 32 / 4)
#define LANE_COLUMN (THREAD % 4 * 2)

// A tile runs the way its matrix does, padded so that a fragment's elements fall in different banks.
template <int LINES, bool ALONG_DEPTH> struct Tile {
    static constexpr int line_step = ALONG_DEPTH ? DEPTH + 4 : 1, term_step = ALONG_DEPTH ? 1 : LINES + 32 / sizeof(Real);
    static constexpr int count = LINES * DEPTH / THREADS;
    Real elements[ALONG_DEPTH ? LINES * line_step : DEPTH * term_step];

    __device__ Real& at(int line, int term) { return elements[line * line_step + term * term_step]; }

    static __device__ Walk own_walk() { return walk(ALONG_DEPTH, LINES, DEPTH, THREAD, THREADS); }

    // Only starts the copies. What is not stored becomes zero, or comes from across the diagonal.
    template <bool MIRRORING> __device__ void load(const u8* base, const Matrix& m, int first_line, int first_term) {
        const Walk w = own_walk();
        const int line = first_line + w.row, term = first_term + w.column;
        const Real* from = (const Real*)base + place(m, line, term);
        const Real* opposite = (const Real*)base + place(m, term, line);
        // The steps that stay inside the matrix, less the lines of a triangle that end before these terms.
        const int idle = m.reach <= 0 ? first_term - line : 0, from_step = ALONG_DEPTH ? idle : 0;
        const int to_step = ALONG_DEPTH ? (term < m.columns ? m.rows - line : 0) : (line < m.rows && idle <= 0 ? m.columns - term : 0);
        const u32 to = (u32)__cvta_generic_to_shared(&at(w.row, w.column));
        UNROLL for (int n = 0; n < count; n++) {
            const int step = n * (w.down + w.across);
            const bool mirrored = MIRRORING && term - line > n * (w.down - w.across);
            asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                :: "r"(to + n * (w.down * line_step + w.across * term_step) * (int)sizeof(Real)),
                "l"(mirrored ? opposite : from), "n"(sizeof(Real)),
                "r"(step >= from_step && step < to_step ? (int)sizeof(Real) : 0));
            from += w.down * m.row + w.across * m.column;
            opposite += w.down * m.column + w.across * m.row;
        }
    }
};

typedef Tile<ROWS, A_ALONG_DEPTH> ATile;
typedef Tile<COLUMNS, B_ALONG_DEPTH> BTile;
struct __align__(16) Stage { ATile a; BTile b; };
typedef f64 Sums[TALL][WIDE][4];

DEVICE void commit_loads() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// After this the oldest stage is whole, and the one before it is free.
DEVICE void await_stage() {
    asm volatile("cp.async.wait_group %0;" :: "n"(STAGES - 2) : "memory");
    __syncthreads();
}

// Eight terms, for the fragments that start at or below `first_row`.
DEVICE void add_terms(Sums& sums, Stage& stage, int first_term, int first_row) {
    const int k = first_term + THREAD % 4;
    f64 b[WIDE][2];
    UNROLL for (int j = 0; j < WIDE; j++) UNROLL for (int n = 0; n < 2; n++) {
        b[j][n] = stage.b.at(FRAGMENT_LEFT(j) + LANE_ROW, k + 4 * n);
    }
    UNROLL for (int i = 0; i < TALL; i++) if (first_row == 0 || FRAGMENT_TOP(i) >= first_row) {
        f64 a[4];
        UNROLL for (int n = 0; n < 4; n++) a[n] = stage.a.at(FRAGMENT_TOP(i) + LANE_ROW + n % 2 * 8, k + n / 2 * 4);
        UNROLL for (int j = 0; j < WIDE; j++) {
            asm volatile("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                : "+d"(sums[i][j][0]), "+d"(sums[i][j][1]), "+d"(sums[i][j][2]), "+d"(sums[i][j][3])
                : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[j][0]), "d"(b[j][1]));
        }
    }
}

DEVICE bool owns_rows_from(int row) { return row / 16 % WARPS_DOWN == WARP / WARPS_ACROSS; }
