// A thread block sums ROWS x COLUMNS results, TILE_K terms at a time. Each thread keeps TALL x WIDE of them in
// registers.

// Lines stay aligned for 16-byte reads, and start in different banks.
#define PAD (16 / (int)sizeof(Number))
#define A_LINE (TILE_K + PAD)
#define B_LINE (COLUMNS + PAD)
#define A_SIZE (ROWS * A_LINE)
#define B_SIZE (TILE_K * B_LINE)
#define A_HELD (ROWS * TILE_K / THREADS)
#define B_HELD (TILE_K * COLUMNS / THREADS)
#if TENSOR_CORES
// A warp covers 4 x 8 threads' sums, which is the instruction's layout transposed, so it has 16 rows.
#define OWN_ROW ((THREAD / 32 / (COLUMNS / WIDE / 8) * 4 + THREAD % 4) * TALL)
#define OWN_COLUMN (THREAD / 4 % (COLUMNS / WIDE) * WIDE)
#else
#define OWN_ROW (THREAD / (COLUMNS / WIDE) * TALL)
#define OWN_COLUMN (THREAD % (COLUMNS / WIDE) * WIDE)
#endif
#define EACH_SUM UNROLL for (int i = 0; i < TALL; i++) UNROLL for (int j = 0; j < WIDE; j++)

DEVICE void add_term(Number* sums, LOCAL const Number* a, LOCAL const Number* b, int k, int first_row) {
    EACH_SUM if (i >= first_row) {
        sums[i * WIDE + j] = fused(a[(OWN_ROW + i) * A_LINE + k], b[k * B_LINE + OWN_COLUMN + j], sums[i * WIDE + j]);
    }
}

// With tensor cores, a warp must call this whole.
DEVICE void add_terms(Number* sums, LOCAL const Number* a, LOCAL const Number* b) {
#if TENSOR_CORES
    // A thread supplies one term in four: its own columns of b, and of a one in each pair of another thread's rows.
    const int row = OWN_ROW / 16 * 16 + THREAD % 32 / 8 * TALL + THREAD / 4 % 2;
    UNROLL for (int step = 0; step < TILE_K / 4; step++) {
        // In this order of the terms, a warp's reads meet in no bank.
        const int k = step / 2 * 8 + step % 2 * 2 + (THREAD & 2) * 2 + (THREAD & 1);
        LOCAL const Number* const own = b + k * B_LINE + OWN_COLUMN;
        EACH_SUM if (i % 2 == 0 && j % 2 == 0) {
            add_block(sums + i * WIDE + j, 1, WIDE, own[j], own[j + 1], a[(row + i) * A_LINE + k]);
        }
    }
#else
    UNROLL for (int k = 0; k < TILE_K; k++) add_term(sums, a, b, k, 0);
#endif
}
