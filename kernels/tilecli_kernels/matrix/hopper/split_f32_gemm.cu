// out = alpha a b + beta c from the slices of a and b, for an a that is general or lower triangular.
//
// Each tile of the list has a word of marks, with a bit for each piece of each warp. The f16 product leaves a marked
// piece unwritten, as c may be out, and the bf16 product writes only those.

typedef struct { Feed feed; Product product; } Arguments;

// With more dot products than this to a thread block, the bf16 product would have been quicker.
#define MANY_DOT_PRODUCTS 24
// So many in one piece seldom come alone.
#define MANY_IN_A_PIECE 4

struct Scheduler {
    const Product& p;
    u8 *workspace, *marked_flag;
    // The bf16 product has searched the marks up to this place, and found so many tiles before it.
    u32 searched, found;

    __device__ Control& control() const { return *(Control*)workspace; }
    __device__ u64* marks() const { return (u64*)(workspace + p.marks); }
    __device__ void report_marks() const { if (!atomicExch(&control().marked, 1)) *marked_flag = 1; }
    __device__ bool is_marked(u32 turn) const { return __ldcg(marks() + turn) != 0; }
    __device__ u32* dots() const { return (u32*)(workspace + p.dots); }

#if SLICES == 2
    __device__ bool went_badly(u32 turn) const {
        return is_marked(turn) || __ldcg(dots() + turn) > CLUSTER * MANY_DOT_PRODUCTS;
    }

    // A cluster most of whose tiles so far went badly marks the rest, rather than do each one twice.
    __device__ u32 next(u32 round, u32 count) {
        if (__popc(round) != 1 || dealt(round) >= count || !control().lossy) return dealt(round);
        cluster_barrier();
        const u32 back = 1 + THREAD % 32;
        const u32 bad = __popc(__ballot_sync(~0u, back <= round && went_badly(dealt(round - back))));
        if (2 * bad <= min(round, 32)) return dealt(round);
        if (THREAD == 0) report_marks();
        for (round += THREAD; dealt(round) < count; round += blockDim.x) marks()[dealt(round)] = ~0ull;
        return count;
    }
#else
    __device__ u32 next(u32 round, u32 count) {
        for (; searched < count; searched += 32) {
            const u32 turn = searched + THREAD % 32, marked = __ballot_sync(~0u, turn < count && is_marked(turn));
            const u32 wanted = dealt(round) - found;
            if (wanted < __popc(marked)) return searched + __fns(marked, 0, wanted + 1);
            found += __popc(marked);
        }
        return count;
    }
#endif

    __device__ void narrow(Tile& tile) const {
        const i64 row = tile.index * p.a_batched * p.a_survey.count + tile.top;
        const i64 column = tile.index * p.b_batched * p.b_survey.count + tile.left / PARTS;
        const Band *a = (Band*)(workspace + p.a_survey.bands), *b = (Band*)(workspace + p.b_survey.bands);
        narrow_to_bands(&tile.begin, &tile.end, a[(u64)row / BAND_LINES], b[(u64)column / BAND_LINES]);
    }
};

// Asks for what a warp's epilogue will read, which would otherwise leave the tensor cores waiting.
DEVICE void prefetch(const Factors& f, const u8* c_base, const Product& p, int index, int top, int left) {
    const int lane = THREAD % 32;
    asm volatile("prefetch.global.L1 [%0];" :: "l"(f.columns + left + lane * 4 % (COLUMNS / PARTS)));
    asm volatile("prefetch.global.L1 [%0];" :: "l"(f.rows + top + lane % 4 * 4));
    if (!ADDS) return;
    const Matrix c = in_batch(p.c, index);
    const bool by_rows = runs_by_rows(c);
    UNROLL for (int n = lane; n < 128; n += 32) {
        const int row = top + (by_rows ? n % 16 : 0), column = left + (by_rows ? n / 16 * 16 / PARTS : n);
        if (row >= c.rows || column >= min(c.columns, left + COLUMNS / PARTS)) continue;
        asm volatile("prefetch.global.L2 [%0];" :: "l"(c_base + place(c, row, column) * C_BYTES));
    }
}

// The sums of the tile's upper or lower `half`. Tensor cores truncate as they add, so the product of the leading
// slices leaves them after every 64 terms.
DEVICE void sum_tile(f32 (&sums)[SUMS], Pipeline& pipeline, const Product& p, Tile tile, int half) {
    const int past_diagonal = p.a.reach <= 0 ? (tile.top + half * 64 + 64) * PARTS : FAR;
    const int end = max(min(past_diagonal, tile.end), tile.begin);
    f32 leading[SUMS], trailing[SUMS] = {};
    const auto start = [&](int, int step) {
        const u32 a = pipeline.box(half), b = pipeline.box(A_BOXES);
        const u32 a_rest = a + 2 * BOX_BYTES, b_rest = b + B_BOXES / 2 * BOX_BYTES;
        fence_sums();
        if (step == 0) {
            multiply_boxes(leading, a, b, false);
            asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
        }
        multiply_boxes(trailing, a, b_rest, true);
        multiply_boxes(trailing, a_rest, b, true);
        if (SLICES == 3 && step == 0) multiply_boxes(trailing, a_rest, b_rest, true);
    };
    mainloop(pipeline, tile.begin, end, start, [&](int step) {
        if (step > 0) return;
        pin(leading);
        UNROLL for (int n = 0; n < SUMS; n++) sums[n] += leading[n];
    });
    skip_stages(pipeline, (end + 63) / 64 * 64, tile.end);
    pin(trailing);
    UNROLL for (int n = 0; n < SUMS; n++) sums[n] = fma(trailing[n], SLICES == 2 ? 0x1p-11f : 1.0f, sums[n]);
}

// It sets `status` if the work must be done another way, and `marked` if the bf16 product has any to do.
PIPELINE_KERNEL void gemm_split_f32(
    const u8* a_base, const u8* b_base, const u8* c_base, u8* out_base, u8* workspace, u8* status, u8* marked,
    Doubt* doubts, const Tile* tiles, const __grid_constant__ Arguments arguments
) {
    const Product& p = arguments.product;
    const Scheduler scheduler = {p, workspace, marked};
    Control& control = scheduler.control();
    if (SLICES == 2 ? control.not_finite : !control.marked) return;
    run_pipeline(arguments.feed, tiles, scheduler, [&](Pipeline& pipeline, Tile tile, u32 turn, int warp) {
        const int top = tile.top + warp * 16, first = tile.left / PARTS;
        prefetch(Factors(a_base, b_base, workspace, p, tile.index), c_base, p, tile.index, top, first);
        f32 sums[SUMS] = {};
        sum_tile(sums, pipeline, p, tile, warp / 4);
        const Factors factors(a_base, b_base, workspace, p, tile.index);
        const int first_mark = (GROUP % CLUSTER * 8 + warp) * PIECES;
        const u32 wanted = SLICES == 2 ? ~0u : scheduler.marks()[turn] >> first_mark;
        u32 unwritten = 0, reviewed = 0, listed = 0;
        const auto review = [&](Number* piece, int number, int left) {
            if (!(wanted >> number & 1)) return false;
            const u32 doubtful = review_piece(piece, factors, top, left, UPPER != PRODUCT, status);
            const u32 count = __reduce_add_sync(~0u, __popc(doubtful));
            reviewed += min(p.out.rows - top, 16) * min(p.out.columns - left, PIECE);
            if (listed + count > MOST_DOUBTS || (SLICES == 2 && count > (unwritten ? 0 : MANY_IN_A_PIECE))) {
                unwritten |= 1 << number;
                return false;
            }
            listed += count;
            list_doubts(doubtful, doubts, control, c_base, p, tile.index, top, left);
            return true;
        };
        write_sums<false>(sums, OWN_MEMORY + warp * PIECE_BYTES, c_base, out_base, p, tile.index, top, first, review);
        if (THREAD % 32 == 0 && SLICES == 3) {
            atomicAdd(&control.by_bf16, (u64)reviewed);
            if (unwritten) *status = 1;
        } else if (THREAD % 32 == 0) {
            if (listed) atomicAdd(scheduler.dots() + turn, listed);
            if (unwritten) atomicOr(scheduler.marks() + turn, (u64)unwritten << first_mark), scheduler.report_marks();
        }
        __syncwarp();
    });
}
