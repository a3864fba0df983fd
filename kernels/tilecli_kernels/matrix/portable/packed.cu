// out = alpha a b + beta c, at the rate of the device's multiply-adders. All have the working type, and the factors
// are packed: a's columns and b's rows are runs of whole, aligned vectors. No term from beyond a's triangle enters
// a sum, not even as a zero, so a NaN reaches only the results that depend on it.

// The strides between a's columns and between b's rows are under 2**32. Row i of a has terms
// from column i - back to column i + a.reach.
typedef struct { Matrix a, b, c, out; Epilogue epilogue; i64 back; } Arguments;

#define LANES (16 / (int)sizeof(Number))
typedef union { VECTOR whole; Number at[LANES]; } Vector;
#define LANE(vectors, n) vectors[(n) / LANES].at[(n) % LANES]

// A tile holds TILE_K lines of A_LINE vectors of a, then as many of B_LINE vectors of b. Tensor cores read four lines
// at once, which the padding starts in different banks.
#define PAD (2 * TENSOR_CORES)
#define A_LINE (ROWS / LANES)
#define B_LINE (COLUMNS / LANES)
#define A_AT(k, n) ((k) * (A_LINE + PAD) + (n))
#define B_AT(k, n) (A_AT(TILE_K, 0) + (k) * (B_LINE + PAD) + (n))
#define TILE_SIZE B_AT(TILE_K, 0)
#define A_HELD (TILE_K * A_LINE / THREADS)
#define B_HELD (TILE_K * B_LINE / THREADS)

// The threads form a grid, DOWN by ACROSS. Each takes every DOWN-th vector of a line of a and every ACROSS-th of b, so
// neighbours read neighbouring banks.
#define DOWN (ROWS / TALL)
#define ACROSS (COLUMNS / WIDE)
#define NTH(n, threads) ((n) / LANES * (threads) * LANES + (n) % LANES)
#if TENSOR_CORES
// A warp covers 8 x 4 of the grid, as the instruction lays out its results.
#define OWN_DOWN (THREAD / 32 / (ACROSS / 4) * 8 + THREAD % 32 / 4)
#define OWN_ACROSS (THREAD / 32 % (ACROSS / 4) * 4 + THREAD % 4)
#else
// Each 32 threads cover 4 x 8 of the grid, and each four 2 x 2, so that pairs of them share every read.
#define OWN_DOWN (THREAD / 32 / (ACROSS / 8) * 4 + (THREAD >> 3 & 2) + (THREAD & 1))
#define OWN_ACROSS (THREAD / 32 % (ACROSS / 8) * 8 + (THREAD >> 1 & 7))
#endif

// Work-groups that run together take a patch this many tiles high, and so share their factors in the cache.
#define BAND 8
#define EACH(n, count) UNROLL for (int n = 0; n < (count); n++)

// Where this thread's share of a factor's first line lies. Past the edge it takes a repeat, which no result uses.
DEVICE GLOBAL const VECTOR* share(GLOBAL const u8* base, Matrix m, int first, int extent, int line) {
    return (GLOBAL const VECTOR*)base + m.start / LANES + min(first / LANES + THREAD % line, (extent - 1) / LANES);
}

// Only starts the loads, so that the sums can hide them.
DEVICE void fetch(VECTOR* held, int count, GLOBAL const VECTOR* from, u32 stride, int line, int k, int end) {
    EACH(n, count) held[n] = from[(u64)(u32)min(k + THREAD / line + n * (THREADS / line), end - 1) * stride];
}

DEVICE void stash(LOCAL VECTOR* tile, const VECTOR* a, const VECTOR* b) {
    EACH(n, A_HELD) tile[A_AT(THREAD / A_LINE + n * (THREADS / A_LINE), THREAD % A_LINE)] = a[n];
    EACH(n, B_HELD) tile[B_AT(THREAD / B_LINE + n * (THREADS / B_LINE), THREAD % B_LINE)] = b[n];
}

// Adds line k of the tile, for those of this thread's rows that lie from `first` to `last` places below its top one.
DEVICE void add_line(Number* sums, LOCAL const VECTOR* tile, int k, int first, int last) {
    Vector a[TALL / LANES], b[WIDE / LANES];
    EACH(n, TALL / LANES) a[n].whole = tile[A_AT(k, OWN_DOWN + n * DOWN)];
    EACH(n, WIDE / LANES) b[n].whole = tile[B_AT(k, OWN_ACROSS + n * ACROSS)];
    EACH(i, TALL) if (NTH(i, DOWN) >= first && NTH(i, DOWN) <= last) EACH(n, WIDE) {
        const int j = i % 2 ? WIDE - 1 - n : n;  // Each product shares an operand with the one before
        sums[i * WIDE + j] = fused(LANE(a, i), LANE(b, j), sums[i * WIDE + j]);
    }
}

#if TENSOR_CORES
// A thread supplies one line in four: its own rows of a, and of b one in each pair of another thread's columns.
DEVICE void add_lines(Number* sums, LOCAL const VECTOR* tile) {
    const int column = (OWN_ACROSS / 4 * 4 + THREAD % 32 / 8) * LANES + NTH(THREAD / 4 % 2, ACROSS);
    EACH(step, TILE_K / 4) {
        const int k = 4 * step + THREAD % 4;
        Vector a[TALL / LANES];
        Number b[WIDE / 2];
        EACH(n, TALL / LANES) a[n].whole = tile[A_AT(k, OWN_DOWN + n * DOWN)];
        EACH(j, WIDE / 2) b[j] = ((LOCAL const Number*)(tile + B_AT(k, 0)))[column + NTH(2 * j, ACROSS)];
        EACH(i, TALL / 2) EACH(j, WIDE / 2) {
            add_block(sums + 2 * i * WIDE + 2 * j, WIDE, 1, LANE(a, 2 * i), LANE(a, 2 * i + 1), b[j]);
        }
    }
}
#else
DEVICE void add_lines(Number* sums, LOCAL const VECTOR* tile) { EACH(k, TILE_K) add_line(sums, tile, k, 0, ROWS); }
#endif

// Writes two rows at a time, as a load cannot start before an earlier store that may be to the same place.
DEVICE void write_results(
    const Number* sums, GLOBAL const u8* c_base, GLOBAL u8* base, Matrix c, Matrix out, Epilogue f, int top, int left
) {
    GLOBAL const Number* const addends = (GLOBAL const Number*)c_base + place(c, top, left);
    GLOBAL Number* const corner = (GLOBAL Number*)base + place(out, top, left);
    const int height = out.rows - top, width = out.columns - left;
    EACH(pair, TALL / 2) {
        Number before[2 * WIDE];
        EACH(n, 2 * WIDE) {
            const int i = NTH(2 * pair + n / WIDE, DOWN), j = NTH(n % WIDE, ACROSS);
            before[n] = real_number(0);
            if (f.adds && i < height && j < width) before[n] = addends[i * c.row + j * c.column];
        }
        EACH(n, 2 * WIDE) {
            const int i = NTH(2 * pair + n / WIDE, DOWN), j = NTH(n % WIDE, ACROSS);
            const Number value = apply_epilogue(f, sums[2 * pair * WIDE + n], before[n], false);
            if (i < height && j < width) put((GLOBAL u8*)corner, i * out.row + j * out.column, value);
        }
    }
}

KERNEL(THREADS) void multiply_packed(
    GLOBAL const u8* a_base, GLOBAL const u8* b_base, GLOBAL const u8* c_base, GLOBAL u8* out_base, const Arguments p
) {
    SHARED VECTOR tiles[2 * TILE_SIZE];
    const u32 strips = (p.out.columns + COLUMNS - 1) / COLUMNS, blocks = (p.out.rows + ROWS - 1) / ROWS,
        block_id = GROUP;
    const u32 index = block_id / strips / blocks, own = block_id - index * strips * blocks;
    const u32 band = own / (BAND * strips) * BAND, height = min(blocks - band, (u32)BAND), within = own - band * strips;
    // The longest sums start first.
    const u32 block = band + within % height;
    const int top = (p.a.reach <= 0 ? blocks - 1 - block : block) * ROWS, left = within / height * COLUMNS;
    if (p.epilogue.upper != PRODUCT && left >= top + ROWS) return;
    const int back = p.back, reach = p.a.reach;
    const int begin = back <= 0 ? top : 0, end = reach <= 0 ? min(p.a.columns, top + ROWS) : p.a.columns;

    GLOBAL const VECTOR* const a = share(a_base, in_batch(p.a, index), top, p.out.rows, A_LINE);
    GLOBAL const VECTOR* const b = share(b_base, in_batch(p.b, index), left, p.out.columns, B_LINE);
    const u32 a_stride = (u32)p.a.column / LANES, b_stride = (u32)p.b.row / LANES;
    Number sums[TALL * WIDE];
    VECTOR a_held[A_HELD], b_held[B_HELD];
    EACH(n, TALL * WIDE) sums[n] = real_number(0);
    fetch(a_held, A_HELD, a, a_stride, A_LINE, begin, end);
    fetch(b_held, B_HELD, b, b_stride, B_LINE, begin, end);
    // The two tiles take turns, so one barrier a turn is enough.
    for (int k = begin, turn = 0; k < end; k += TILE_K, turn ^= TILE_SIZE) {
        stash(tiles + turn, a_held, b_held);
        fetch(a_held, A_HELD, a, a_stride, A_LINE, k + TILE_K, end);
        fetch(b_held, B_HELD, b, b_stride, B_LINE, k + TILE_K, end);
        BARRIER();
        if (k + TILE_K <= end && k + TILE_K - 1 - top <= reach && top + ROWS - 1 - k <= back) {
            add_lines(sums, tiles + turn);
        } else {
            _Pragma("unroll 1") for (int n = 0; n < min(TILE_K, end - k); n++) {
                const i64 ahead = k + n - top - OWN_DOWN * LANES;
                add_line(sums, tiles + turn, n, max(ahead - reach, (i64)0), min(ahead + back, (i64)ROWS));
            }
        }
    }
    write_results(sums, c_base, out_base, in_batch(p.c, index), in_batch(p.out, index), p.epilogue,
        top + OWN_DOWN * LANES, left + OWN_ACROSS * LANES);
}
