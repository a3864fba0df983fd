// Products of planes on the 8-bit tensor cores: CHECKING, of the steps, and otherwise of each modulus's residues.

DEVICE void sum_bytes(u32 (&sums)[COLUMNS / 2], Ring& ring, Tile tile, int warp) {
    const auto start = [&](int k) {
        fence_sums();
        multiply_boxes(sums, ring.box(warp / 4), ring.box(A_BOXES), k > 0);
    };
    each_stage(ring, 0, tile.end, start, [] {});
    pin(sums);
}

#if CHECKING
RING_KERNEL void check_sizes(
    const Line* a_lines, const Line* b_lines, u8* refused, const Tile* tiles, const __grid_constant__ Feed feed
) {
    run_ring(feed, tiles, [&](Ring& ring, Tile tile, u32, int warp) {
        u32 sums[COLUMNS / 2];
        sum_bytes(sums, ring, tile, warp);
        const Line* const rows = a_lines + tile.top + warp * 16 + THREAD % 32 / 4;
        const Line* const columns = b_lines + tile.left + THREAD % 4 * 2;
        bool too_small = false;
        UNROLL for (int n = 0; n < COLUMNS / 2; n++) {
            too_small |= sums[n] < rows[n / 2 % 2 * 8].owed + columns[n / 4 * 8 + n % 2].owed;
        }
        if (too_small) *refused = 1;
    });
}
#else
typedef struct { Feed feed; i64 columns, plane; } Arguments;

RING_KERNEL void multiply_residues(u8* planes, const Tile* tiles, const __grid_constant__ Arguments p) {
    run_ring(p.feed, tiles, [&](Ring& ring, Tile tile, u32 index, int warp) {
        u32 sums[COLUMNS / 2];
        sum_bytes(sums, ring, tile, warp);
        const Modulus m = moduli[index % MODULI];
        UNROLL for (int half = 0; half < 2; half++) {
            const int top = tile.top + warp * 16 + half * 8;
            u32* const words = (u32*)(planes + index * p.plane) + fragment_word(top, tile.left, p.columns);
            UNROLL for (int j = 0; j < COLUMNS / 16; j++) {
                u32 bytes[4];
                UNROLL for (int n = 0; n < 4; n++) {
                    bytes[n] = reduced(dot_of_bytes(sums[8 * j + n / 2 * 4 + 2 * half + n % 2], m.powers[0], 0), m);
                }
                words[32 * j] = packed(bytes);
            }
        }
    });
}
#endif
