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
#define OWN_ROW (THREAD / (COLUMNS / WIDE) * TALL)
#define OWN_COLUMN (THREAD % (COLUMNS / WIDE) * WIDE)
#define EACH_SUM UNROLL for (int i = 0; i < TALL; i++) UNROLL for (int j = 0; j < WIDE; j++)

DEVICE void add_term(Number* sums, LOCAL const Number* a, LOCAL const Number* b, int k, int first_row) {
    EACH_SUM if (i >= first_row) {
        sums[i * WIDE + j] = fused(a[(OWN_ROW + i) * A_LINE + k], b[k * B_LINE + OWN_COLUMN + j], sums[i * WIDE + j]);
    }
}

DEVICE void add_terms(Number* sums, LOCAL const Number* a, LOCAL const Number* b) {
    UNROLL for (int k = 0; k < TILE_K; k++) add_term(sums, a, b, k, 0);
}
