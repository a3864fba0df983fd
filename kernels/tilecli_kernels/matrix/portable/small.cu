// A product, or with SOLVING a solve, whose a has at most TILE_K rows and columns, and is general or lower triangular.
// A subgroup takes TILE_K columns of one matrix, a column to a thread. Tiles pass through shared memory both ways, so
// that any layout moves in whole sectors. With ONE_A, the whole batch has the same a, which a thread block then reads
// once.

typedef struct { Matrix a, b, c, out; Epilogue epilogue; i64 count; } Arguments;

#define SUBGROUPS (THREADS / SUBGROUP)
// The lines of a stay aligned for 16-byte reads, and each subgroup's tile starts in other banks.
#define A_SIZE (TILE_K * A_DOWN + (TILE_K < 32 ? TILE_K : 0))
#define SHARE ((TILE_K + SUBGROUPS - 1) / SUBGROUPS)
#define X_SIZE (TILE_K * X_DOWN)

DEVICE Number row_sum(LOCAL const Number* row, const Number* x, int count) {
    Number sum = real_number(0);
    UNROLL for (int k = 0; k < TILE_K; k++) if (k < count) sum = fused(row[k], x[k], sum);
    return sum;
}

// No term from beyond a triangle enters a sum, not even as a zero.
DEVICE void multiply_column(LOCAL const Number* tile, Matrix a, LOCAL Number* column) {
    Number x[TILE_K];
    UNROLL for (int k = 0; k < TILE_K; k++) x[k] = column[k * X_DOWN];
    if (a.reach > 0) {
        _Pragma("unroll 4") for (int i = 0; i < TILE_K; i++) column[i * X_DOWN] = row_sum(tile + i * A_DOWN, x, TILE_K);
        return;
    }
    UNROLL for (int i = 0; i < TILE_K; i++) {
        const Number sum = row_sum(tile + i * A_DOWN, x, i);
        column[i * X_DOWN] = a.reach == 0 || a.unit ? fused(tile[i * A_DOWN + i], x[i], sum) : sum;
    }
}

#if SOLVING
// Solves UNKNOWNS rows at a time, as a long substitution, unrolled, outgrows the registers and the instruction cache.
DIVERGENT void solve_column(
    LOCAL const Number* a, LOCAL const Number* reciprocals, LOCAL Number* x, GLOBAL u8* status
) {
    ROLLED for (int top = 0; top < TILE_K; top += UNKNOWNS) {
        Number rest[UNKNOWNS];
        UNROLL for (int i = 0; i < UNKNOWNS; i++) rest[i] = x[(top + i) * X_DOWN];
        ROLLED for (int first = 0; first < top; first += UNKNOWNS) UNROLL for (int k = 0; k < UNKNOWNS; k++) {
            const Number known = negated(x[(first + k) * X_DOWN]);
            UNROLL for (int i = 0; i < UNKNOWNS; i++)
                rest[i] = fused(a[(top + i) * A_DOWN + first + k], known, rest[i]);
        }
        if (top) UNROLL for (int i = 0; i < UNKNOWNS; i++) x[(top + i) * X_DOWN] = rest[i];
        substitute(a + top * (A_DOWN + 1), reciprocals + top, x + top * X_DOWN, status);
    }
}
#endif

// One element of a result that has a c, or is a triangle of sums.
DEVICE Number result_at(
    LOCAL const Number* sums, GLOBAL const u8* c_base, Matrix c, Epilogue f, int row, int column, int left
) {
    const bool above = f.upper > UNUSED && column > row, mirrored = above && f.upper == MIRRORED;
    const int i = mirrored ? column : row, j = mirrored ? row : column;
    const bool has_addend = above && !mirrored ? f.upper == ADDEND : f.adds;
    const Number addend = has_addend ? get(PORT_C, c_base, place(c, i, left + j)) : real_number(0);
    if (above && !mirrored) return addend;
    return conjugated(apply_epilogue(f, sums[i * X_DOWN + j], addend, i == j), mirrored && f.hermitian);
}

KERNEL(THREADS) void small_matrices(
    GLOBAL const u8* a_base, GLOBAL const u8* b_base, GLOBAL const u8* c_base, GLOBAL u8* out_base, GLOBAL u8* status,
    const Arguments p
) {
    SHARED Number a_tiles[(ONE_A ? 1 : SUBGROUPS) * A_SIZE] __attribute__((aligned(16)));
    SHARED Number x_tiles[SUBGROUPS * X_SIZE];
    LOCAL Number* const a_tile = a_tiles + (ONE_A ? 0 : THREAD / SUBGROUP * A_SIZE);
    LOCAL Number* const x_tile = x_tiles + THREAD / SUBGROUP * X_SIZE;
    // Spare subgroups must reach the barriers too, so they read the last strip.
    const i64 own = (i64)GROUP * SUBGROUPS + THREAD / SUBGROUP, strip = own < p.count ? own : p.count - 1;
    const u32 strips = (p.out.columns + TILE_K - 1) / TILE_K;
    const i64 index = strips == 1 ? strip : p.count >> 32 ? strip / strips : (u32)strip / strips;
    const int left = (strip - index * strips) * TILE_K, columns = own < p.count ? p.out.columns - left : 0;
    const Matrix a = in_batch(p.a, index), b = in_batch(p.b, index), out = in_batch(p.out, index);

    Number a_held[TILE_K], b_held[TILE_K];
#if ONE_A
    // Each subgroup brings its share of the rows.
    const int first = THREAD / SUBGROUP * SHARE;
    UNROLL for (int n = 0; n < SHARE; n++) {
        a_held[n] = element(PORT_A, a_base, a, first + n, MEMBER, place(a, first + n, MEMBER));
    }
#else
    fetch(a_held, TILE_K, TILE_K, PORT_A, a_base, a, 0, 0);
#endif
    fetch(b_held, TILE_K, TILE_K, PORT_B, b_base, b, 0, left);
#if SOLVING
    UNROLL for (int n = 0; n < TILE_K; n++)
        b_held[n] = scaled(number(p.epilogue.alpha[0], p.epilogue.alpha[1]), b_held[n]);
#endif
#if ONE_A
    UNROLL for (int n = 0; n < SHARE; n++) if (first + n < TILE_K) {
        a_tile[(first + n) * A_DOWN + MEMBER] = conjugated(a_held[n], a.conjugated);
    }
#else
    stash(a_held, TILE_K, TILE_K, a, a_tile, A_DOWN);
#endif
    stash(b_held, TILE_K, TILE_K, b, x_tile, X_DOWN);
    BARRIER();
#if SOLVING
    SHARED Number reciprocals[THREADS] __attribute__((aligned(16)));
    reciprocals[THREAD] = reciprocal(a_tile[MEMBER * (A_DOWN + 1)]);
    BARRIER();
    if (MEMBER < columns) solve_column(a_tile, reciprocals + THREAD / SUBGROUP * SUBGROUP, x_tile + MEMBER, status);
#else
    multiply_column(a_tile, a, x_tile + MEMBER);
#endif
    BARRIER();

    const Walk w = tile_walk(out, TILE_K, TILE_K);
    const i64 step = w.down * out.row + w.across * out.column;
    const int count = w.down ? (w.column < columns ? out.rows : 0) : (w.row < out.rows ? columns : 0);
    i64 at = place(out, w.row, left + w.column);
    if (SOLVING || (p.epilogue.upper == PRODUCT && !p.epilogue.adds)) {
        LOCAL const Number* sum = x_tile + w.row * X_DOWN + w.column;
        UNROLL for (int n = 0; n < TILE_K; n++, at += step, sum += w.down * X_DOWN + w.across) {
            const Number value = SOLVING ? *sum : scaled(number(p.epilogue.alpha[0], p.epilogue.alpha[1]), *sum);
            if (n < count) put(out_base, at, value);
        }
        return;
    }
    _Pragma("unroll 4") for (int n = 0; n < TILE_K; n++, at += step) if (n < count) {
        const int row = w.row + n * w.down, column = w.column + n * w.across;
        put(out_base, at, result_at(x_tile, c_base, in_batch(p.c, index), p.epilogue, row, column, left));
    }
}
