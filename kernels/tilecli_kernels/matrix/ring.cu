// Feeds Hopper's tensor cores. Depth counts 16-bit elements, and a factor has PLANES matrices of them.
//
// A group stays on its multiprocessor and works through a list of tiles, each with its own stretch of the sum, so an
// empty triangle costs nothing. One thread keeps a ring of STAGES shared buffers full through the copy engine, and
// two warpgroups multiply 64 rows each. The groups of a CLUSTER lie one above the other, and share their loads of b.

typedef struct __align__(64) { u64 words[16]; } TensorMap;
// A list covers the whole batch, or one matrix and is used again for each.
typedef struct { i32 top, left, begin, end, index; } Tile;
typedef struct {
    TensorMap a_map, b_map;
    // The first two are 1 where each matrix of the batch has its own factor.
    i32 a_batched, b_batched, tiles, repeats;
} Feed;

// Every copy is a box of 64 x 64 elements.
#define BOX_BYTES 8192
#define A_BOXES (2 * PLANES)
#define B_BOXES (COLUMNS / 64 * PLANES)
#define STAGE_BYTES ((A_BOXES + B_BOXES) * BOX_BYTES)
#define OWN_MEMORY (memory + STAGES * STAGE_BYTES + 128)

// The stages, the barriers that say when one is full and when it is empty, and the kernel's OWN_MEMORY.
extern __shared__ __align__(1024) u8 memory[];

// A thread's place in the ring. Addresses are in shared memory.
struct Ring {
    u32 start, stage, phase;

    __device__ u32 box(int index) const { return start + stage * STAGE_BYTES + index * BOX_BYTES; }
    __device__ u32 full(u32 which) const { return start + STAGES * STAGE_BYTES + 8 * which; }
    __device__ u32 empty(u32 which) const { return full(STAGES + which); }
    __device__ void advance() { if (++stage == STAGES) stage = 0, phase ^= 1; }
};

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
template <bool ALONG_DEPTH, bool FOR_ALL>
DEVICE void load_box(const Ring& ring, int box, const TensorMap* map, int line, int k, int plane) {
    const int x = ALONG_DEPTH ? k : line, y = ALONG_DEPTH ? line : k;
    const u32 to = ring.box(box), barrier = ring.full(ring.stage);
    if (FOR_ALL) asm volatile(COPY ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;"
        :: "r"(to), "l"(map), "r"(x), "r"(y), "r"(plane), "r"(barrier), "h"((u16)((1 << CLUSTER) - 1)) : "memory");
    else asm volatile(COPY " [%0], [%1, {%2, %3, %4}], [%5];"
        :: "r"(to), "l"(map), "r"(x), "r"(y), "r"(plane), "r"(barrier) : "memory");
}

// Sixteen elements of swizzled boxes: 8 lines lie 1024 bytes apart, and boxes one after another.
DEVICE u64 operand(u32 box, bool along_depth, int step) {
    const u32 address = box + step * (along_depth ? 32 : 2048);
    return (address & 0x3ffff) >> 4 | (u64)(along_depth ? 1 : BOX_BYTES >> 4) << 16 | 64ull << 32 | 1ull << 62;
}

DEVICE void multiply_boxes(Sum (&sums)[COLUMNS / 2], u32 a, u32 b, bool adding) {
    UNROLL for (int step = 0; step < 4; step++) {
        wgmma(sums, operand(a, A_ALONG_DEPTH, step), operand(b, B_ALONG_DEPTH, step), adding || step > 0);
    }
}

// Keeps the compiler from moving a use of the sums across the wait that completes them.
DEVICE void pin(Sum (&sums)[COLUMNS / 2]) {
    UNROLL for (int n = 0; n < COLUMNS / 2; n++) asm volatile("" : SUM_REGISTER(sums[n]) :: "memory");
}

// Calls `visit(tile, index in the batch)` for this cluster's share. The list has the longest sums first, and is dealt
// out forwards and backwards in turn, which evens the shares.
template <typename Visit> DEVICE void each_tile(const Feed& p, const Tile* tiles, Visit visit) {
    const u32 clusters = gridDim.x / CLUSTER, own = GROUP / CLUSTER, count = p.tiles * p.repeats;
    for (u32 round = 0; round * clusters < count; round++) {
        const u32 turn = round * clusters + (round % 2 ? clusters - 1 - own : own);
        if (turn >= count) break;
        Tile tile = tiles[turn % p.tiles];
        tile.top += GROUP % CLUSTER * 128;
        visit(tile, tile.index + turn / p.tiles);
    }
}

DEVICE void load_tile(Ring& ring, const Feed& p, Tile tile, u32 index) {
    for (int k = tile.begin; k < tile.end; k += 64, ring.advance()) {
        wait_for(ring.empty(ring.stage), ring.phase ^ 1);
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
            :: "r"(ring.full(ring.stage)), "r"(STAGE_BYTES) : "memory");
        UNROLL for (int box = 0; box < A_BOXES; box++) {
            const int line = tile.top + box % 2 * 64, plane = index * p.a_batched * PLANES + box / 2;
            load_box<A_ALONG_DEPTH, false>(ring, box, &p.a_map, line, k, plane);
        }
        UNROLL for (int n = 0; n < B_BOXES; n += CLUSTER) {
            const int box = n + GROUP % CLUSTER, line = tile.left + box % (COLUMNS / 64) * 64;
            const int plane = index * p.b_batched * PLANES + box / (COLUMNS / 64);
            load_box<B_ALONG_DEPTH, (CLUSTER > 1)>(ring, A_BOXES + box, &p.b_map, line, k, plane);
        }
    }
}

DEVICE void fence_sums() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// `start(k)` begins the products of one stage. `then()` runs once all but those after its last commit are done.
template <typename Start, typename Then>
DEVICE void each_stage(Ring& ring, int begin, int end, Start start, Then then) {
    u32 previous = 0;
    for (int k = begin; k < end; k += 64, previous = ring.stage, ring.advance()) {
        wait_for(ring.full(ring.stage), ring.phase);
        start(k);
        asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
        if (k > begin) release(ring.empty(previous));
        then();
    }
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    release(ring.empty(previous));
}

#if CLUSTER > 1
#define RING_KERNEL extern "C" __global__ __launch_bounds__(384, 1) __cluster_dims__(CLUSTER, 1, 1)
#else
#define RING_KERNEL extern "C" __global__ __launch_bounds__(384, 1)
#endif

// A kernel's body. Eight warps, of 16 rows each, call `use(ring, tile, index in the batch, warp)`.
template <typename Use> DEVICE void run_ring(const Feed& p, const Tile* tiles, Use use) {
    Ring ring = {(u32)__cvta_generic_to_shared(memory)};
    if (THREAD == 0) {
        for (int stage = 0; stage < STAGES; stage++) {
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(ring.full(stage)));
            asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(ring.empty(stage)), "r"(8 * CLUSTER));
        }
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    cluster_barrier();

    // Through a shuffle, the compiler knows that a whole warp agrees on it.
    const int warp = __shfl_sync(~0u, THREAD / 32, 0) - 4;
    if (warp < 0) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (THREAD == 0) each_tile(p, tiles, [&](Tile tile, u32 index) { load_tile(ring, p, tile, index); });
        __syncwarp();
        // A group must outlive the signals that its neighbour sends it.
        if (CLUSTER > 1) cluster_barrier();
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        each_tile(p, tiles, [&](Tile tile, u32 index) { use(ring, tile, index, warp); });
        if (CLUSTER > 1) cluster_barrier();
    }
}
