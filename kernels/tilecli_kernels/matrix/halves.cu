// out = alpha a b + beta c on Hopper's tensor cores, for 16-bit factors or SPLIT ones (see halves_split.cu).
//
// A group stays on its multiprocessor and works through a list of tiles, each with its own stretch of the sum, so an
// empty triangle costs nothing. One thread keeps a ring of STAGES shared buffers full through the copy engine, and
// two warpgroups multiply 64 rows each. The groups of a CLUSTER lie one above the other, and share their loads of b.

typedef struct __align__(64) { u64 words[16]; } TensorMap;
typedef struct { u32 peak, lost; } RowFacts;
typedef struct { i32 top, left, begin, end; } Tile;
typedef struct {
    TensorMap a_map, b_map;
    Matrix a, b, c, out;
    Finish finish;
    i64 a_lines, b_lines;
    // 1 where each matrix of the batch has its own factor. `side` is 1 for a lower triangular a and -1 for an upper.
    i32 a_batched, b_batched, tiles, batch, side, aligned;
} Arguments;

// Every copy is a box of 64 x 64 elements.
#define BOX_BYTES 8192
#define PLANES (1 + SPLIT)
#define A_BOXES (2 * PLANES)
#define B_BOXES (COLUMNS / 64 * PLANES)
#define STAGE_BYTES ((A_BOXES + B_BOXES) * BOX_BYTES)
#define SUMS (COLUMNS / 2)

DEVICE void wait_for(u32 barrier, u32 phase) {
    u32 done;
    do asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
        : "=r"(done) : "r"(barrier), "r"(phase) : "memory");
    while (!done);
}

// Each warp tells every group that loads into this stage.
DEVICE void release(u32 barrier) {
    if (THREAD % 32 >= CLUSTER) return;
    if (CLUSTER == 1) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
    else asm volatile("{.reg .b32 r; mapa.shared::cluster.u32 r, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [r];}"
        :: "r"(barrier), "r"(THREAD % 32) : "memory");
}

DEVICE void cluster_barrier() {
    if (CLUSTER == 1) __syncthreads();
    else asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

#define COPY "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
DEVICE void load_box(u32 to, const TensorMap* map, bool along_depth, int line, int k, int plane, u32 barrier, bool shared) {
    const int x = along_depth ? k : line, y = along_depth ? line : k;
    if (shared) asm volatile(COPY ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;"
        :: "r"(to), "l"(map), "r"(x), "r"(y), "r"(plane), "r"(barrier), "h"((u16)((1 << CLUSTER) - 1)) : "memory");
    else asm volatile(COPY " [%0], [%1, {%2, %3, %4}], [%5];"
        :: "r"(to), "l"(map), "r"(x), "r"(y), "r"(plane), "r"(barrier) : "memory");
}

// Sixteen terms of swizzled boxes: 8 lines lie 1024 bytes apart, and boxes one after another.
DEVICE u64 operand(u32 box, bool along_depth, int step) {
    const u32 address = box + step * (along_depth ? 32 : 2048);
    return (address & 0x3ffff) >> 4 | (u64)(along_depth ? 1 : BOX_BYTES >> 4) << 16 | 64ull << 32 | 1ull << 62;
}

DEVICE void multiply_boxes(f32 (&sums)[SUMS], u32 a, u32 b, bool adding) {
    UNROLL for (int step = 0; step < 4; step++) {
        wgmma(sums, operand(a, A_ALONG_DEPTH, step), operand(b, B_ALONG_DEPTH, step), adding || step > 0);
    }
}

// Keeps the compiler from moving a use of the sums across the wait that completes them.
DEVICE void pin(f32 (&sums)[SUMS]) {
    UNROLL for (int n = 0; n < SUMS; n++) asm volatile("" : "+f"(sums[n]) :: "memory");
}

// Overwrites what a warpgroup's box on the diagonal holds from beyond the triangle.
DEVICE void mask(u8* box, const Arguments& p) {
    _Pragma("unroll 4") for (int line = THREAD % 128 / 64; line < 64; line += 2) {
        const int within = THREAD % 64;
        const int beyond = p.side * (A_ALONG_DEPTH ? within - line : line - within);
        if (beyond > p.a.reach) *(u16*)(box + line * 128 + (within * 2 ^ line % 8 * 16)) = p.a.unit && beyond == 0 ? ONE : 0;
    }
    asm volatile("fence.proxy.async.shared::cta; bar.sync %0, 128;" :: "r"(THREAD / 128) : "memory");
}

DEVICE bool all_finite(const f32 (&sums)[SUMS]) {
    f32 nan_if_not[4] = {};
    UNROLL for (int n = 0; n < SUMS; n++) nan_if_not[n % 4] = fma(sums[n], 0.0f, nan_if_not[n % 4]);
    return nan_if_not[0] + nan_if_not[1] + nan_if_not[2] + nan_if_not[3] == 0;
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
        UNROLL for (int m = n; m < n + PARTS; m++) sums[m] = sums[m] * power_of_two(half) * power_of_two(exponent - half);
    }
    return doubtful;
}
#endif

// Calls `visit(tile, index in the batch)` for this cluster's share. The list has the longest sums first, and is dealt
// out forwards and backwards in turn, which evens the shares.
template <typename Visit> DEVICE void each_tile(const Arguments& p, const Tile* tiles, Visit visit) {
    const u32 clusters = gridDim.x / CLUSTER, own = GROUP / CLUSTER, count = p.tiles * p.batch;
    for (u32 round = 0; round * clusters < count; round++) {
        const u32 turn = round * clusters + (round % 2 ? clusters - 1 - own : own);
        if (turn >= count) break;
        Tile tile = tiles[turn % p.tiles];
        tile.top += GROUP % CLUSTER * 128;
        visit(tile, turn / p.tiles);
    }
}

// SPLIT, the first two buffers hold the rows' facts in place of the factors.
extern "C" __global__ __launch_bounds__(384, 1)
#if CLUSTER > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
void multiply_halves(
    const u8* a_base, const u8* b_base, const u8* c_base, u8* out_base, const Tile* tiles, u8* alarm,
    const __grid_constant__ Arguments p
) {
    extern __shared__ __align__(1024) u8 memory[];
    const u32 ring = (u32)__cvta_generic_to_shared(memory);
    const u32 full = ring + STAGES * STAGE_BYTES + 8 * PIECE_BYTES, empty = full + 8 * STAGES;
    if (THREAD == 0) {
        for (int stage = 0; stage < STAGES; stage++) {
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(full + 8 * stage));
            asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(empty + 8 * stage), "r"(8 * CLUSTER));
        }
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    cluster_barrier();

    u32 stage = 0, phase = 0;
    const auto advance = [&] { if (++stage == STAGES) stage = 0, phase ^= 1; };
    // Through a shuffle, the compiler knows that a whole warp agrees on it.
    const int warp = __shfl_sync(~0u, THREAD / 32, 0) - 4;
    if (warp < 0) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (THREAD == 0) each_tile(p, tiles, [&](Tile tile, u32 index) {
            for (int k = tile.begin; k < tile.end; k += 64, advance()) {
                const u32 a = ring + stage * STAGE_BYTES, b = a + A_BOXES * BOX_BYTES, filled = full + 8 * stage;
                wait_for(empty + 8 * stage, phase ^ 1);
                asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(filled), "r"(STAGE_BYTES) : "memory");
                UNROLL for (int box = 0; box < A_BOXES; box++) {
                    const int plane = index * p.a_batched * PLANES + box / 2;
                    load_box(a + box * BOX_BYTES, &p.a_map, A_ALONG_DEPTH, tile.top + box % 2 * 64, k, plane, filled, false);
                }
                UNROLL for (int n = 0; n < B_BOXES; n += CLUSTER) {
                    const int box = n + GROUP % CLUSTER, plane = index * p.b_batched * PLANES + box / (COLUMNS / 64);
                    const int line = tile.left + box % (COLUMNS / 64) * 64;
                    load_box(b + box * BOX_BYTES, &p.b_map, B_ALONG_DEPTH, line, k, plane, filled, CLUSTER > 1);
                }
            }
        });
        __syncwarp();
        // A group must outlive the signals that its neighbour sends it.
        if (CLUSTER > 1) cluster_barrier();
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        each_tile(p, tiles, [&](Tile tile, u32 index) {
            const int top = tile.top + warp * 16;
            f32 sums[SUMS] = {};
#if SPLIT
            // Tensor cores truncate as they add, so the leading product leaves them after every 64 terms.
            f32 leading[SUMS], trailing[SUMS] = {};
#endif
            // The cluster loads what any of its rows needs; these 64 let the rest go by.
            const int diagonal = (tile.top + warp / 4 * 64) * PARTS;
            const int begin = p.side < 0 ? min(diagonal, (tile.end - 1) / 64 * 64) : tile.begin;
            const int end = p.side > 0 ? min(diagonal + 64 * PARTS, tile.end) : tile.end;
            const auto let_go_by = [&](int from, int to) {
                for (int k = from; k < to; k += 64, advance()) {
                    wait_for(full + 8 * stage, phase);
                    release(empty + 8 * stage);
                }
            };
            let_go_by(tile.begin, begin);
            u32 previous = 0;
            for (int k = begin; k < end; k += 64, previous = stage, advance()) {
                const u32 a = ring + stage * STAGE_BYTES + warp / 4 * BOX_BYTES, b = ring + stage * STAGE_BYTES + A_BOXES * BOX_BYTES;
                wait_for(full + 8 * stage, phase);
#if SPLIT
                asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
                multiply_boxes(leading, a, b, false);
                asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
                multiply_boxes(trailing, a, b + B_BOXES / 2 * BOX_BYTES, true);
                multiply_boxes(trailing, a + 2 * BOX_BYTES, b, true);
#else
                if (p.side && k == diagonal) mask(memory + (a - ring), p);
                asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
                multiply_boxes(sums, a, b, true);
#endif
                asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
                if (k > begin) release(empty + 8 * previous);
#if SPLIT
                pin(leading);
                UNROLL for (int n = 0; n < SUMS; n++) sums[n] += leading[n];
#endif
            }
            asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
            release(empty + 8 * previous);
            let_go_by((end + 63) / 64 * 64, tile.end);

#if SPLIT
            pin(trailing);
            UNROLL for (int n = 0; n < SUMS; n++) sums[n] = fma(trailing[n], 0x1p-11f, sums[n]);
            const RowFacts* const rows = (const RowFacts*)a_base + index * p.a_batched * p.a_lines + top;
            const RowFacts* const columns = (const RowFacts*)b_base + index * p.b_batched * p.b_lines + tile.left / PARTS;
            if (unscale(sums, rows, columns) | !all_finite(sums)) *alarm = 1;
#else
            pin(sums);
            const bool spoiled = p.side && __any_sync(~0u, !all_finite(sums));
#endif

            const Matrix c = in_batch(p.c, index), out = in_batch(p.out, index);
            f32* const piece = (f32*)(memory + STAGES * STAGE_BYTES + warp * PIECE_BYTES);
            ROLLED for (int turn = 0; turn < COLUMNS / 32; turn++) {
                const int left = tile.left / PARTS + turn * PIECE;
                if (top >= out.rows || left >= out.columns || (p.finish.upper != PRODUCT && left >= top + 16)) break;
                __syncwarp();
                UNROLL for (int each = 0; each < COLUMNS / 32; each++) if (each == turn) {
                    UNROLL for (int n = 0; n < 16; n += 2) {
                        f32* const pair = piece + (THREAD % 32 / 4 + n / 2 % 2 * 8) * 34 + n / 4 * 8 + THREAD % 4 * 2;
                        *(float2*)pair = make_float2(sums[each * 16 + n], sums[each * 16 + n + 1]);
                    }
                }
                __syncwarp();
#if !SPLIT
                if (spoiled) mend_piece(piece, a_base, b_base, p.a, p.b, index, p.side, top, left);
                __syncwarp();
#endif
                write_piece((Number*)piece, c_base, out_base, c, out, p.finish, p.aligned, top, left);
            }
        });
        if (CLUSTER > 1) cluster_barrier();
    }
}
