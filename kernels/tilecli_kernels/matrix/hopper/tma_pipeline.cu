// The TMA pipeline that feeds Hopper's tensor cores. K counts 16-bit elements.
//
// A persistent thread block works through a list of tiles, each with its own range of K, so that an empty triangle
// costs nothing. One producer thread keeps STAGES shared buffers full, and two consumer warpgroups multiply 64 rows
// each. The blocks of a CLUSTER lie one above the other, and share their loads of b.
//
// A stage holds PLANES planes of each factor. With three planes in memory, each 64 terms take two STEPS: a stage of
// planes 0 and 1, then one of planes 0 and 2.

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

// A thread's place in the pipeline. Addresses are in shared memory.
struct Pipeline {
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

// Each warp tells every block that loads into this stage.
DEVICE void release(u32 barrier) {
    if (THREAD % 32 >= CLUSTER) return;
    if (CLUSTER == 1) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
    else asm volatile("{.reg .b32 r; mapa.shared::cluster.u32 r, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [r];}"
        :: "r"(barrier), "r"(THREAD % 32) : "memory");
}

DEVICE void cluster_barrier() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

#define COPY "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
template <bool K_MAJOR, bool FOR_ALL>
DEVICE void load_box(const Pipeline& pipeline, int box, const TensorMap* map, int line, int k, int plane) {
    const int x = K_MAJOR ? k : line, y = K_MAJOR ? line : k;
    const u32 to = pipeline.box(box), barrier = pipeline.full(pipeline.stage);
    if (FOR_ALL) asm volatile(COPY ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;"
        :: "r"(to), "l"(map), "r"(x), "r"(y), "r"(plane), "r"(barrier), "h"((u16)((1 << CLUSTER) - 1)) : "memory");
    else asm volatile(COPY " [%0], [%1, {%2, %3, %4}], [%5];"
        :: "r"(to), "l"(map), "r"(x), "r"(y), "r"(plane), "r"(barrier) : "memory");
}

// Sixteen elements of swizzled boxes: 8 lines lie 1024 bytes apart, and boxes one after another.
DEVICE u64 operand(u32 box, bool k_major, int step) {
    const u32 address = box + step * (k_major ? 32 : 2048);
    return (address & 0x3ffff) >> 4 | (u64)(k_major ? 1 : BOX_BYTES >> 4) << 16 | 64ull << 32 | 1ull << 62;
}

DEVICE void multiply_boxes(Sum (&sums)[COLUMNS / 2], u32 a, u32 b, bool adding) {
    UNROLL for (int step = 0; step < 4; step++) {
        wgmma(sums, operand(a, A_K_MAJOR, step), operand(b, B_K_MAJOR, step), adding || step > 0);
    }
}

// Keeps the compiler from moving a use of the sums across the wait that completes them.
DEVICE void pin(Sum (&sums)[COLUMNS / 2]) {
    UNROLL for (int n = 0; n < COLUMNS / 2; n++) asm volatile("" : SUM_REGISTER(sums[n]) :: "memory");
}

// The list has the longest sums first. It is dealt out forwards and backwards in turn, which evens the shares.
DEVICE u32 dealt(u32 round) {
    const u32 clusters = gridDim.x / CLUSTER, own = GROUP / CLUSTER;
    return round * clusters + (round % 2 ? clusters - 1 - own : own);
}

// A scheduler gives the place in the list of this cluster's `next` tile, and may `narrow` that tile's range of K.
// Every warp of the cluster calls both, with all its lanes, and must get the same answers.
struct EveryTile {
    __device__ u32 next(u32 round, u32) { return dealt(round); }
    __device__ void narrow(Tile&) const {}
};

template <typename Scheduler, typename Visit>
DEVICE void each_tile(const Feed& p, const Tile* tiles, Scheduler scheduler, Visit visit) {
    const u32 count = p.tiles * p.repeats;
    for (u32 round = 0, turn; (turn = scheduler.next(round, count)) < count; round++) {
        Tile tile = tiles[turn % p.tiles];
        tile.index += turn / p.tiles;
        scheduler.narrow(tile);
        tile.top += GROUP % CLUSTER * 128;
        visit(tile, turn);
    }
}

DEVICE void load_tile(Pipeline& pipeline, const Feed& p, Tile tile) {
    constexpr int stored = PLANES + STEPS - 1;
    for (int k = tile.begin; k < tile.end; k += 64) ROLLED for (int step = 1; step <= STEPS; step++) {
        wait_for(pipeline.empty(pipeline.stage), pipeline.phase ^ 1);
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
            :: "r"(pipeline.full(pipeline.stage)), "r"(STAGE_BYTES) : "memory");
        UNROLL for (int box = 0; box < A_BOXES; box++) {
            const int line = tile.top + box % 2 * 64, plane = tile.index * p.a_batched * stored + box / 2 * step;
            load_box<A_K_MAJOR, false>(pipeline, box, &p.a_map, line, k, plane);
        }
        UNROLL for (int n = 0; n < B_BOXES; n += CLUSTER) {
            const int box = n + GROUP % CLUSTER, line = tile.left + box % (COLUMNS / 64) * 64;
            const int plane = tile.index * p.b_batched * stored + box / (COLUMNS / 64) * step;
            load_box<B_K_MAJOR, (CLUSTER > 1)>(pipeline, A_BOXES + box, &p.b_map, line, k, plane);
        }
        pipeline.advance();
    }
}

DEVICE void fence_sums() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// `start(k, step)` begins the products of one stage. `then(step)` runs once all but its last commit are done.
template <typename Start, typename Then>
DEVICE void mainloop(Pipeline& pipeline, int begin, int end, Start start, Then then) {
    u32 previous = 0;
    for (int k = begin; k < end; k += 64) UNROLL for (int step = 0; step < STEPS; step++) {
        wait_for(pipeline.full(pipeline.stage), pipeline.phase);
        start(k, step);
        asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
        if (k > begin || step > 0) release(pipeline.empty(previous));
        then(step);
        previous = pipeline.stage, pipeline.advance();
    }
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    if (begin < end) release(pipeline.empty(previous));
}

// The cluster loads what any of its rows needs; a warpgroup skips the rest.
DEVICE void skip_stages(Pipeline& pipeline, int begin, int end) {
    for (int k = begin; k < end; k += 64) for (int step = 0; step < STEPS; step++) {
        wait_for(pipeline.full(pipeline.stage), pipeline.phase);
        release(pipeline.empty(pipeline.stage));
        pipeline.advance();
    }
}

#if CLUSTER > 1
#define PIPELINE_KERNEL extern "C" __global__ __launch_bounds__(384, 1) __cluster_dims__(CLUSTER, 1, 1)
#else
#define PIPELINE_KERNEL extern "C" __global__ __launch_bounds__(384, 1)
#endif

// A kernel's body. Eight warps, of 16 rows each, call `use(pipeline, tile, its place in the list, warp)`.
template <typename Scheduler, typename Use>
DEVICE void run_pipeline(const Feed& p, const Tile* tiles, Scheduler scheduler, Use use) {
    Pipeline pipeline = {(u32)__cvta_generic_to_shared(memory)};
    if (THREAD == 0) {
        for (int stage = 0; stage < STAGES; stage++) {
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(pipeline.full(stage)));
            asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(pipeline.empty(stage)), "r"(8 * CLUSTER));
        }
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    cluster_barrier();

    // Through a shuffle, the compiler knows that a whole warp agrees on it.
    const int warp = __shfl_sync(~0u, THREAD / 32, 0) - 4;
    if (warp < 0) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        each_tile(p, tiles, scheduler, [&](Tile tile, u32) {
            if (THREAD == 0) load_tile(pipeline, p, tile);
            __syncwarp();
        });
        // A block must outlive the signals that its neighbour sends it.
        if (CLUSTER > 1) cluster_barrier();
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        each_tile(p, tiles, scheduler, [&](Tile tile, u32 turn) { use(pipeline, tile, turn, warp); });
        if (CLUSTER > 1) cluster_barrier();
    }
}
