// Products of planes on the 8-bit tensor cores: of the magnitudes if ESTIMATING, and otherwise of the residues.

// `a_bands`, `b_bands` and `needs` are places in the workspace. `line` and `plane` are the strides of the sums.
typedef struct {
    Feed feed;
    i64 a_bands, b_bands, needs, line, plane;
    i32 rows, columns, k, triangular, lower_only, unused;
} Arguments;

struct InBands : EveryTile {
    const Band *a, *b;

    __device__ InBands(const u8* workspace, const Arguments& p)
        : a((const Band*)(workspace + p.a_bands)), b((const Band*)(workspace + p.b_bands)) {}
    __device__ void narrow(Tile& tile) const {
        narrow_to_bands(&tile.begin, &tile.end, a[tile.top / BAND_LINES], b[tile.left / BAND_LINES]);
    }
};

DEVICE void sum_bytes(Sum (&sums)[COLUMNS / 2], Pipeline& pipeline, Tile tile, int warp) {
    const auto start = [&](int, int) {
        fence_sums();
        multiply_boxes(sums, pipeline.box(warp / 4), pipeline.box(A_BOXES), true);
    };
    mainloop(pipeline, tile.begin, tile.end, start, [](int) {});
    pin(sums);
}

#if ESTIMATING
// The 2-norm in units that each count of moduli allows a line.
__constant__ f32 longest_lines[MOST_MODULI - LEAST_MODULI + 1] = LONGEST_TABLE;

// Notes that a block needs lines of this length, given as bits, so that NaN is the longest.
DEVICE void demand(u32 length, int top, int left, u8* workspace, const Arguments& p) {
    if (top >= p.rows || left >= p.columns || (p.lower_only && left > top)) return;
    u32 extra = 0;
    UNROLL for (int n = 0; n <= MOST_MODULI - LEAST_MODULI; n++) extra += length > as_uint(longest_lines[n]);
    if (!extra) return;
    u32* const need = (u32*)(workspace + p.needs) + top / BLOCK * (p.line / BLOCK) + left / BLOCK;
    const u64 terms = p.triangular ? top / BLOCK * BLOCK + BLOCK : p.k;
    for (u32 n = atomicMax(need, extra); n < extra; n++) atomicAdd(((Control*)workspace)->demand + n, terms);
}

PIPELINE_KERNEL void ozaki_estimate(
    const Line* a_lines, const Line* b_lines, u8* workspace, const Tile* tiles, const __grid_constant__ Arguments p
) {
    if (!((const Control*)workspace)->uneven) return;
    run_pipeline(p.feed, tiles, InBands(workspace, p), [&](Pipeline& pipeline, Tile tile, u32, int warp) {
        f32 sums[COLUMNS / 2] = {};
        sum_bytes(sums, pipeline, tile, warp);
        const int top = tile.top + warp * 16;
        const Line rows[2] = {a_lines[top + THREAD % 32 / 4], a_lines[top + THREAD % 32 / 4 + 8]};
        // Outside the bands, every sum is exactly zero.
        const f32 ratio = tile.begin < tile.end ? LEAST_RATIO * SCALED_NORM * SCALED_NORM * rsqrt((f32)p.k) : 0;
        UNROLL for (int block = 0; block < COLUMNS; block += BLOCK) {
            u32 longest = 0;
            UNROLL for (int n = block / 2; n < (block + BLOCK) / 2; n++) {
                const Line row = rows[n / 2 % 2], column = b_lines[tile.left + n / 4 * 8 + THREAD % 4 * 2 + n % 2];
                const f32 error = rounding_error(row, column);
                longest = max(longest, as_uint(fabs(__fdividef(error * ratio, fmax(sums[n], 0x1p-40f)))));
            }
            longest = __reduce_max_sync(~0u, longest);
            if (THREAD % 32 == 0) demand(longest, top, tile.left + block, workspace, p);
        }
        __syncwarp();
    });
}
#else
PIPELINE_KERNEL void ozaki_multiply(
    u8* planes, const u8* workspace, const Tile* tiles, const __grid_constant__ Arguments p
) {
    run_pipeline(p.feed, tiles, InBands(workspace, p), [&](Pipeline& pipeline, Tile tile, u32, int warp) {
        u32 sums[COLUMNS / 2] = {};
        sum_bytes(sums, pipeline, tile, warp);
        const Modulus m = moduli[tile.index / FORMS];
        UNROLL for (int half = 0; half < 2; half++) {
            const int top = tile.top + warp * 16 + half * 8;
            u32* const words = (u32*)(planes + tile.index * p.plane) + fragment_word(top, tile.left, p.line);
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
