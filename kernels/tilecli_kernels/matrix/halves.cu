// out = alpha a b + beta c on Hopper's tensor cores, for 16-bit factors or SPLIT ones (see halves_split.cu).

typedef struct {
    Feed feed;
    Matrix a, b, c, out;
    Finish finish;
    i64 a_lines, b_lines;
    // `side` is 1 for a lower triangular a and -1 for an upper.
    i32 side, aligned;
} Arguments;

// Overwrites what a warpgroup's box on the diagonal holds from beyond the triangle.
DEVICE void mask(u8* box, const Arguments& p) {
    _Pragma("unroll 4") for (int line = THREAD % 128 / 64; line < 64; line += 2) {
        const int within = THREAD % 64;
        const int beyond = p.side * (A_ALONG_DEPTH ? within - line : line - within);
        u16* const element = (u16*)(box + line * 128 + (within * 2 ^ line % 8 * 16));
        if (beyond > p.a.reach) *element = p.a.unit && beyond == 0 ? ONE : 0;
    }
    asm volatile("fence.proxy.async.shared::cta; bar.sync %0, 128;" :: "r"(THREAD / 128) : "memory");
}

#if SPLIT
// Undoes the rows' scales. An element that lost precision is off by under 2**-20 times the other factor's peak, in
// scaled terms; a sum too small to cover that is reported.
DEVICE bool unscale(f32 (&sums)[SUMS], const RowFacts* a, const RowFacts* b) {
    const RowFacts rows[2] = {a[THREAD % 32 / 4], a[THREAD % 32 / 4 + 8]};
    bool doubtful = false;
    UNROLL for (int n = 0; n < SUMS; n += PARTS) {
        const RowFacts row = rows[n / 2 % 2], column = b[(n / 4 * 8 + THREAD % 4 * 2 + n % 2) / PARTS];
        const f32 size = fabs(sums[n]) + (PARTS == 2 ? fabs(sums[n + PARTS - 1]) : 0.0f);
        doubtful |= row.peak && column.peak && size < 16.0f * (row.lost + column.lost);
        const int exponent = exponent_of(row.peak) + exponent_of(column.peak), half = exponent >> 1;
        const f32 first = power_of_two(half), second = power_of_two(exponent - half);
        UNROLL for (int m = n; m < n + PARTS; m++) sums[m] = sums[m] * first * second;
    }
    return doubtful;
}
#endif

// The cluster loads what any of its rows needs; a warpgroup lets the rest go by.
DEVICE void let_go_by(Ring& ring, int begin, int end) {
    for (int k = begin; k < end; k += 64, ring.advance()) {
        wait_for(ring.full(ring.stage), ring.phase);
        release(ring.empty(ring.stage));
    }
}

// The sums of the tile's upper or lower `half`.
DEVICE void sum_tile(f32 (&sums)[SUMS], Ring& ring, const Arguments& p, Tile tile, int half) {
    const int diagonal = (tile.top + half * 64) * PARTS;
    const int begin = p.side < 0 ? min(diagonal, (tile.end - 1) / 64 * 64) : tile.begin;
    const int end = p.side > 0 ? min(diagonal + 64 * PARTS, tile.end) : tile.end;
    let_go_by(ring, tile.begin, begin);
#if SPLIT
    // Tensor cores truncate as they add, so the leading product leaves them after every 64 terms.
    f32 leading[SUMS], trailing[SUMS] = {};
    const auto start = [&](int) {
        const u32 a = ring.box(half), b = ring.box(A_BOXES);
        fence_sums();
        multiply_boxes(leading, a, b, false);
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
        multiply_boxes(trailing, a, b + B_BOXES / 2 * BOX_BYTES, true);
        multiply_boxes(trailing, a + 2 * BOX_BYTES, b, true);
    };
    each_stage(ring, begin, end, start, [&] {
        pin(leading);
        UNROLL for (int n = 0; n < SUMS; n++) sums[n] += leading[n];
    });
#else
    const auto start = [&](int k) {
        if (p.side && k == diagonal) mask(memory + (ring.box(half) - ring.start), p);
        fence_sums();
        multiply_boxes(sums, ring.box(half), ring.box(A_BOXES), true);
    };
    each_stage(ring, begin, end, start, [] {});
#endif
    let_go_by(ring, (end + 63) / 64 * 64, tile.end);
#if SPLIT
    pin(trailing);
    UNROLL for (int n = 0; n < SUMS; n++) sums[n] = fma(trailing[n], 0x1p-11f, sums[n]);
#else
    pin(sums);
#endif
}

// SPLIT, the first two buffers hold the rows' facts in place of the factors.
RING_KERNEL void multiply_halves(
    const u8* a_base, const u8* b_base, const u8* c_base, u8* out_base, u8* alarm, const Tile* tiles,
    const __grid_constant__ Arguments p
) {
    run_ring(p.feed, tiles, [&](Ring& ring, Tile tile, u32 index, int warp) {
        const int top = tile.top + warp * 16, first = tile.left / PARTS;
        f32 sums[SUMS] = {};
        sum_tile(sums, ring, p, tile, warp / 4);
#if SPLIT
        const RowFacts* const rows = (const RowFacts*)a_base + index * p.feed.a_batched * p.a_lines + top;
        const RowFacts* const columns = (const RowFacts*)b_base + index * p.feed.b_batched * p.b_lines + first;
        if (unscale(sums, rows, columns) | !all_finite(sums)) *alarm = 1;
#endif
        u8* const room = OWN_MEMORY + warp * PIECE_BYTES;
        write_sums<false>(sums, room, a_base, b_base, c_base, out_base, p, index, top, first);
    });
}
