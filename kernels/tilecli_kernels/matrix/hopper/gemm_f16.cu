// out = alpha a b + beta c on Hopper's tensor cores, for 16-bit factors.

// `side` is 1 for a lower triangular a and -1 for an upper.
typedef struct { Feed feed; Matrix a, b, c, out; Epilogue epilogue; i32 side, aligned; } Arguments;

// Overwrites what a warpgroup's box on the diagonal holds from beyond the triangle.
DEVICE void mask(u8* box, const Arguments& p) {
    _Pragma("unroll 4") for (int line = THREAD % 128 / 64; line < 64; line += 2) {
        const int within = THREAD % 64;
        const int beyond = p.side * (A_K_MAJOR ? within - line : line - within);
        u16* const element = (u16*)(box + line * 128 + (within * 2 ^ line % 8 * 16));
        if (beyond > p.a.reach) *element = p.a.unit && beyond == 0 ? ONE : 0;
    }
    asm volatile("fence.proxy.async.shared::cta; bar.sync %0, 128;" :: "r"(THREAD / 128) : "memory");
}

// The sums of the tile's upper or lower `half`.
DEVICE void sum_tile(f32 (&sums)[SUMS], Pipeline& pipeline, const Arguments& p, Tile tile, int half) {
    const int diagonal = tile.top + half * 64;
    const int begin = p.side < 0 ? min(diagonal, (tile.end - 1) / 64 * 64) : tile.begin;
    const int end = p.side > 0 ? min(diagonal + 64, tile.end) : tile.end;
    skip_stages(pipeline, tile.begin, begin);
    const auto start = [&](int k, int) {
        if (p.side && k == diagonal) mask(memory + (pipeline.box(half) - pipeline.start), p);
        fence_sums();
        multiply_boxes(sums, pipeline.box(half), pipeline.box(A_BOXES), true);
    };
    mainloop(pipeline, begin, end, start, [](int) {});
    skip_stages(pipeline, (end + 63) / 64 * 64, tile.end);
    pin(sums);
}

PIPELINE_KERNEL void gemm_f16(
    const u8* a_base, const u8* b_base, const u8* c_base, u8* out_base, const Tile* tiles,
    const __grid_constant__ Arguments p
) {
    run_pipeline(p.feed, tiles, EveryTile(), [&](Pipeline& pipeline, Tile tile, u32, int warp) {
        f32 sums[SUMS] = {};
        sum_tile(sums, pipeline, p, tile, warp / 4);
        u8* const room = OWN_MEMORY + warp * PIECE_BYTES;
        const int top = tile.top + warp * 16;
        write_mended<false>(sums, room, a_base, b_base, c_base, out_base, p, tile.index, top, tile.left);
    });
}
