// out = alpha a b + beta c, for an a that is general, lower triangular, or SYMMETRIC and stored in its lower half.

// Thread blocks that run side by side come from this many blocks of rows, so that they share both factors in the L2
// cache.
#define BAND 8

// One thread's copies for a stage of a symmetric a, on or past the diagonal. Each element comes from the half that is
// stored. A warp takes 8 rows of 4 terms, which fall in different banks and fill their sectors either way.
struct MirroredLoad {
    ATile& tile;
    const Number* first;
    const Matrix& m;
    int top, first_term;

    __device__ void start(int share = 0, int shares = 1) const {
        constexpr int copies = ROWS * TILE_K / THREADS;
        UNROLL for (int n = 0; n < copies; n++) if (n * shares / copies == share) {
            const int piece = WARP * copies + n, line = piece / 4 * 8 + LANE_ROW, term = piece % 4 * 4 + THREAD % 4;
            const u32 row = max(top + line, first_term + term), column = min(top + line, first_term + term);
            const u32 to = __cvta_generic_to_shared(&tile.at(line, term));
            copy<sizeof(Number)>(to, first + row * m.row + column * m.column, row < m.rows);
        }
    }
};

// Adds the fragments on the diagonal, term by term.
DEVICE void add_plainly(Sums& sums, Stage& stage, int top, const Matrix& a) {
    Number added[WIDE][4] = {};
    ROLLED for (int k = 0; k < TILE_K; k++) UNROLL for (int half = 0; half < 2; half++) {
        const int row = LANE_ROW + 8 * half;
        const Number factor = k == row && a.unit ? real_number(1) : conjugated(stage.a.at(top + row, k), A_CONJUGATED);
        UNROLL for (int j = 0; j < WIDE; j++) UNROLL for (int n = 0; n < 2; n++) {
            const Number other = stage.b.at(FRAGMENT_LEFT(j) + LANE_COLUMN + n, k);
            if (k <= row + a.reach + a.unit) added[j][2 * half + n] = fused(factor, other, added[j][2 * half + n]);
        }
    }
    UNROLL for (int i = 0; i < TALL; i++) if (FRAGMENT_TOP(i) == top) {
        UNROLL for (int j = 0; j < WIDE; j++) UNROLL for (int n = 0; n < 4; n++) {
            UNROLL for (int part = 0; part < PARTS; part++) sums[i][j][part][n] += part_of(added[j][n], part);
        }
    }
}

// Adds a stage that meets the diagonal at row `top`. Zeros may stand for what lies beyond it only if b's part is
// finite.
DEVICE void add_triangle(Sums& sums, Stage& stage, int top, const Matrix& a) {
    bool plain = false;
    if (top / 16 % WARPS_DOWN == WARP / WARPS_ACROSS) {
        Real nan_if_not_finite = 0;
        UNROLL for (int j = 0; j < WIDE; j++) UNROLL for (int k = THREAD % 4, n = 0; n < 4; k += 4, n++) {
            nan_if_not_finite = fma(magnitude(stage.b.at(FRAGMENT_LEFT(j) + LANE_ROW, k)), (Real)0, nan_if_not_finite);
        }
        plain = __any_sync(~0u, nan_if_not_finite != 0);
    }
    if (plain) add_plainly(sums, stage, top, a);
    const auto masked = [&](Number value, int row, int term) {
        return top + term <= row + a.reach ? value : real_number(a.unit && top + term == row);
    };
    UNROLL for (int term = 0; term < TILE_K; term += 8) {
        add_terms(sums, stage, term, top + 16 * plain, masked, Nothing());
    }
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS)
void gemm_f64(
    const u8* a_base, const u8* b_base, const u8* c_base, u8* out_base, const u8* workspace,
    const __grid_constant__ Blocks blocks_left
) {
    const Arguments& p = blocks_left.product;
    const u32 strips = (p.out.columns + COLUMNS - 1) / COLUMNS, blocks = (p.out.rows + ROWS - 1) / ROWS;
    const u32 index = GROUP / (strips * blocks), tile = GROUP % (strips * blocks);
    const u32 band = tile / (BAND * strips) * BAND, height = min(blocks - band, BAND), within = tile - band * strips;
    // The last rows of a triangle have the longest sums, so they start first.
    const int top = (blocks - 1 - band - within % height) * ROWS, left = within / height * COLUMNS;
    if (p.epilogue.upper != PRODUCT && left >= top + ROWS) return;
    if (blocks_left.line && !is_left_to_f64(blocks_left, workspace, top, left)) return;
    const Number *const a = first_of(a_base, p.a, index), *const b = first_of(b_base, p.b, index);
    const bool triangular = p.a.reach <= 0;
    const int k_end = triangular ? min(p.a.columns, top + ROWS) : p.a.columns;
    const int dense = SYMMETRIC ? max(top - AHEAD, 0) : triangular ? top : k_end;

    const auto loads = [&](int k) -> Loads<> {
        return {stage_of(k).a.load(a, p.a, top, k, k_end), stage_of(k).b.load(b, p.b, left, k, k_end)};
    };
    const auto mirrored_loads = [&](int k) -> Loads<MirroredLoad> {
        return {{stage_of(k).a, a, p.a, top, k}, loads(k).b};
    };
    ROLLED for (int k = 0; k < AHEAD; k += TILE_K) {
        if (SYMMETRIC && k >= top) mirrored_loads(k).start();
        else loads(k).start();
    }
    Sums sums = {};
    ROLLED for (int k = 0; k < dense; k += TILE_K) {
        await_stage();
        add_stage(sums, stage_of(k), loads(k + AHEAD));
    }
    ROLLED for (int k = dense; k < k_end; k += TILE_K) {
        await_stage();
        if (SYMMETRIC) {
            add_stage(sums, stage_of(k), mirrored_loads(k + AHEAD));
            continue;
        }
        if (k + AHEAD < k_end) loads(k + AHEAD).start();
        else commit_loads();
        add_triangle(sums, stage_of(k), k - top, p.a);
    }

    const Matrix c = in_batch(p.c, index), out = in_batch(p.out, index);
    ROLLED for (int turn = 0; turn < 2 * TALL; turn++) {
        Number values[WIDE][2];
        UNROLL for (int each = 0; each < 2 * TALL; each++) if (each == turn) {
            UNROLL for (int j = 0; j < WIDE; j++) {
                UNROLL for (int n = 0; n < 2; n++) values[j][n] = sum_at(sums, each / 2, j, each % 2 * 2 + n);
            }
        }
        const int row = top + FRAGMENT_TOP(turn / 2) + turn % 2 * 8 + LANE_ROW;
        write_row(values, c_base, out_base, c, out, p, row, left + FRAGMENT_LEFT(0) + LANE_COLUMN);
    }
}
