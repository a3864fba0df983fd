// Writes an f32 or c64 matrix as two f16 ones, such that row i is (high + low / 2048) * 2**exponent_of(peak of row i)
// to within a unit in the last place (Ootomo and Yokota, 2022). The first pass finds each row's peak; the second
// splits, and counts the elements that are too far below their row's peak to keep that precision.
//
// A complex row becomes a real one of twice the length. The right factor's becomes two, (re, -im) and (im, re), so
// that a real product of the two gives the complex one.

typedef struct { Matrix m; i64 line, plane, lines; i32 second_pass, doubled; } Arguments;

#define SIDE 64
#define WIDTH (SIDE / PARTS)
#define LINE (WIDTH + 1)

DEVICE void write_halves(GLOBAL u8* planes, i64 at, i64 plane, const f32* values) {
    f32 high[8], low[8];
    UNROLL for (int n = 0; n < 8; n++) {
        high[n] = nearest_half(values[n]);
        low[n] = (values[n] - high[n]) * 2048.0f;
    }
    store_halves(planes, at, high);
    store_halves(planes, at + plane, low);
}

KERNEL(THREADS) void split_rows(GLOBAL const u8* base, GLOBAL u8* planes, GLOBAL u8* row_facts, const Arguments p) {
    SHARED Number tile[SIDE * LINE];
    const u32 strips = (p.m.columns + WIDTH - 1) / WIDTH, blocks = (p.m.rows + SIDE - 1) / SIDE, group = GROUP;
    const int left = group % strips * WIDTH, top = group / strips % blocks * SIDE;
    const u32 index = group / strips / blocks;
    // The product uses a triangle's boxes up to the one on the diagonal.
    if (p.m.reach <= 0 && left >= top + SIDE) return;
    const Matrix m = in_batch(p.m, index);
    GLOBAL RowFacts* const facts = (GLOBAL RowFacts*)row_facts + index * p.lines + top;

    Number held[SIDE * WIDTH / THREADS];
    fetch(held, SIDE, WIDTH, PORT_A, base, m, top, left);
    stash(held, SIDE, WIDTH, m, tile, LINE);
    BARRIER();

    if (!p.second_pass) {
        if (THREAD < SIDE && top + THREAD < m.rows) {
            u32 peak = 0;
            LOCAL const f32* const reals = (LOCAL const f32*)(tile + THREAD * LINE);
            UNROLL for (int n = 0; n < SIDE; n++) peak = max(peak, as_uint(fabs(reals[n])));
            atomic_max(&facts[THREAD].peak, peak);
        }
        return;
    }
    const int first = THREAD % 8 * 8;
    UNROLL for (int row = THREAD / 8; row < SIDE; row += THREADS / 8) {
        if (top + row >= m.rows) break;
        const f32 scale = power_of_two(-exponent_of(facts[row].peak));
        f32 values[8];
        u32 lost = 0;
        UNROLL for (int n = 0; n < 8; n++) {
            const f32 given = ((LOCAL f32*)(tile + row * LINE))[first + n];
            values[n] = given * scale;
            lost += given != 0 && fabs(values[n]) < 0x1p-13f;
        }
        if (lost) atomic_add(&facts[row].lost, lost);
        const i64 at = 2 * index * p.plane + (i64)(top + row) * (1 + p.doubled) * p.line + left * PARTS + first;
        if (PARTS == 2 && p.doubled) {
            f32 swapped[8];
            UNROLL for (int n = 0; n < 8; n++) swapped[n] = values[n ^ 1];
            write_halves(planes, at + p.line, p.plane, swapped);
            UNROLL for (int n = 1; n < 8; n += 2) values[n] = -values[n];
        }
        write_halves(planes, at, p.plane, values);
    }
}
