// out = alpha a b, or out += alpha a b, at the rate of the device's multiply-adders. Both factors have the working type
// and are packed: a's columns and b's rows are runs of whole, aligned vectors. No term from beyond a's triangle enters a
// sum, not even as a zero, so a NaN reaches only the results that depend on it.

// Row i of a has terms from column i - back to column i + a.reach.
typedef struct { Matrix a, b, out; Finish finish; i64 back; } Arguments;

#define LANES (16 / (int)sizeof(Number))
typedef union { VECTOR whole; Number at[LANES]; } Vector;

// A tile holds DEPTH lines of A_LINE vectors of a, then as many of B_LINE vectors of b.
#define A_LINE (ROWS / LANES)
#define B_LINE (COLUMNS / LANES)
#define A_SIZE (DEPTH * A_LINE)
#define TILE_SIZE (A_SIZE + DEPTH * B_LINE)
#define A_HELD (DEPTH * A_LINE / THREADS)
#define B_HELD (DEPTH * B_LINE / THREADS)

// The threads form a grid, DOWN by ACROSS. Each takes every DOWN-th vector of a line of a and every ACROSS-th of b, so
// neighbours read neighbouring banks. Any 32 cover 4 x 8 of the grid, and any four 2 x 2, which halves their reads.
#define DOWN (ROWS / TALL)
#define ACROSS (COLUMNS / WIDE)
#define OWN_DOWN (THREAD / 32 / (ACROSS / 8) * 4 + (THREAD >> 3 & 2) + (THREAD & 1))
#define OWN_ACROSS (THREAD / 32 % (ACROSS / 8) * 8 + (THREAD >> 1 & 7))
#define NTH(n, threads) ((n) / LANES * (threads) * LANES + (n) % LANES)

// Groups that run together take a patch this many tiles high, and so share their factors in the cache.
#define BAND 8
#define EACH(n, count) UNROLL for (int n = 0; n < (count); n++)

// Where this thread's share of a factor's first line lies. Past the edge it takes a repeat, which no result uses.
DEVICE GLOBAL const VECTOR* share(GLOBAL const u8* base, Matrix m, int first, int extent, int line) {
    return (GLOBAL const VECTOR*)base + m.start / LANES + min(first / LANES + THREAD % line, (extent - 1) / LANES);
}

// Only starts the loads, so that the sums can hide them.
DEVICE void fetch(VECTOR* held, int count, GLOBAL const VECTOR* from, i64 stride, int line, int k, int end) {
    EACH(n, count) held[n] = from[min(k + THREAD / line + n * (THREADS / line), end - 1) * (i64)(int)(stride / LANES)];
}

DEVICE void stash(LOCAL VECTOR* tile, const VECTOR* a, const VECTOR* b) {
    EACH(n, A_HELD) tile[THREAD + n * THREADS] = a[n];
    EACH(n, B_HELD) tile[A_SIZE + THREAD + n * THREADS] = b[n];
}

// Line k of the tile, for those of this thread's rows that lie from `first` to `last` places below its top one.
DEVICE void add_line(Number* sums, LOCAL const VECTOR* tile, int k, int first, int last) {
    Vector a[TALL / LANES], b[WIDE / LANES];
    EACH(n, TALL / LANES) a[n].whole = tile[k * A_LINE + OWN_DOWN + n * DOWN];
    EACH(n, WIDE / LANES) b[n].whole = tile[A_SIZE + k * B_LINE + OWN_ACROSS + n * ACROSS];
    EACH(i, TALL) if (NTH(i, DOWN) >= first && NTH(i, DOWN) <= last) EACH(n, WIDE) {
        const int j = ZIGZAG && i % 2 ? WIDE - 1 - n : n;
        sums[i * WIDE + j] = fused(a[i / LANES].at[i % LANES], b[j / LANES].at[j % LANES], sums[i * WIDE + j]);
    }
}

// Two rows at a time, as a load cannot start before an earlier store that may be to the same place.
DEVICE void write_results(const Number* sums, GLOBAL u8* base, Matrix out, Finish f, int top, int left) {
    EACH(pair, TALL / 2) {
        Number before[2 * WIDE];
        EACH(n, 2 * WIDE) {
            const int row = top + NTH(2 * pair + n / WIDE, DOWN), column = left + NTH(n % WIDE, ACROSS);
            const bool wanted = f.adds && row < out.rows && column < out.columns;
            before[n] = wanted ? ((GLOBAL const Number*)base)[place(out, row, column)] : real_number(0);
        }
        EACH(n, 2 * WIDE) {
            const int row = top + NTH(2 * pair + n / WIDE, DOWN), column = left + NTH(n % WIDE, ACROSS);
            const Number value = finished(f, sums[2 * pair * WIDE + n], before[n], false);
            if (row < out.rows && column < out.columns) put(base, place(out, row, column), value);
        }
    }
}

KERNEL(THREADS) void multiply_packed(GLOBAL const u8* a_base, GLOBAL const u8* b_base, GLOBAL u8* out_base, const Arguments p) {
    SHARED VECTOR tiles[2 * TILE_SIZE];
    const u32 strips = (p.out.columns + COLUMNS - 1) / COLUMNS, blocks = (p.out.rows + ROWS - 1) / ROWS, group = GROUP;
    const u32 index = group / strips / blocks, own = group - index * strips * blocks;
    const u32 band = own / (BAND * strips) * BAND, height = min(blocks - band, (u32)BAND), within = own - band * strips;
    // The longest sums start first.
    const u32 block = band + within % height;
    const int top = (p.a.reach <= 0 ? blocks - 1 - block : block) * ROWS, left = within / height * COLUMNS;
    if (p.finish.upper != PRODUCT && left >= top + ROWS) return;
    const int back = p.back, reach = p.a.reach;
    const int begin = back <= 0 ? top : 0, end = reach <= 0 ? min(p.a.columns, top + ROWS) : p.a.columns;

    GLOBAL const VECTOR* const a = share(a_base, in_batch(p.a, index), top, p.out.rows, A_LINE);
    GLOBAL const VECTOR* const b = share(b_base, in_batch(p.b, index), left, p.out.columns, B_LINE);
    Number sums[TALL * WIDE];
    VECTOR a_held[A_HELD], b_held[B_HELD];
    EACH(n, TALL * WIDE) sums[n] = real_number(0);
    fetch(a_held, A_HELD, a, p.a.column, A_LINE, begin, end);
    fetch(b_held, B_HELD, b, p.b.row, B_LINE, begin, end);
    // The two tiles take turns, so one barrier a turn is enough.
    for (int k = begin, turn = 0; k < end; k += DEPTH, turn ^= TILE_SIZE) {
        stash(tiles + turn, a_held, b_held);
        BARRIER();
        fetch(a_held, A_HELD, a, p.a.column, A_LINE, k + DEPTH, end);
        fetch(b_held, B_HELD, b, p.b.row, B_LINE, k + DEPTH, end);
        if (k + DEPTH <= end && k + DEPTH - 1 - top <= reach && top + ROWS - 1 - k <= back) {
            EACH(n, DEPTH) add_line(sums, tiles + turn, n, 0, ROWS);
        } else {
            _Pragma("unroll 1") for (int n = 0; n < min(DEPTH, end - k); n++) {
                const i64 ahead = k + n - top - OWN_DOWN * LANES;
                add_line(sums, tiles + turn, n, max(ahead - reach, (i64)0), min(ahead + back, (i64)ROWS));
            }
        }
    }
    write_results(sums, out_base, in_batch(p.out, index), p.finish, top + OWN_DOWN * LANES, left + OWN_ACROSS * LANES);
}
