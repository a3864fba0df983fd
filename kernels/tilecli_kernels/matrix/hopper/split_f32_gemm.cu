// out = alpha a b + beta c from the slices of a and b, for an a that is general or lower triangular.
//
// Each tile of the list has a word of marks, with a bit for each piece of each warp. The f16 product leaves a marked
// piece unwritten, as c may be out, and the bf16 product writes only those.

// `marks` is their place in the workspace.
typedef struct {
    Feed feed;
    Matrix a, b, c, out;
    Epilogue epilogue;
    Survey a_survey, b_survey;
    i64 marks, aligned;
} Arguments;

struct Scheduler {
    const Arguments& p;
    u8* workspace;
    // The bf16 product has searched the marks up to this place, and found so many tiles before it.
    u32 searched, found;

    __device__ Control& control() const { return *(Control*)workspace; }
    __device__ u64* marks() const { return (u64*)(workspace + p.marks); }
    __device__ bool is_marked(u32 turn) const { return __ldcg(marks() + turn) != 0; }

#if SLICES == 2
    // A cluster that has marked most of its tiles so far marks the rest, rather than do each one twice.
    __device__ u32 next(u32 round, u32 count) {
        if (__popc(round) != 1 || dealt(round) >= count || !control().lossy) return dealt(round);
        cluster_barrier();
        const u32 back = 1 + THREAD % 32;
        const u32 marked = __popc(__ballot_sync(~0u, back <= round && is_marked(dealt(round - back))));
        if (2 * marked <= min(round, 32)) return dealt(round);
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

    __device__ i64 first_line(const Survey& survey, int batched, u32 index) const {
        return (i64)index * batched * survey.count;
    }

    __device__ void narrow(Tile& tile) const {
        const i64 row = first_line(p.a_survey, p.feed.a_batched, tile.index) + tile.top;
        const i64 column = first_line(p.b_survey, p.feed.b_batched, tile.index) + tile.left / PARTS;
        const Band *a = (Band*)(workspace + p.a_survey.bands), *b = (Band*)(workspace + p.b_survey.bands);
        narrow_to_bands(&tile.begin, &tile.end, a[row / BAND_LINES], b[column / BAND_LINES]);
    }

    __device__ Factors factors(const u8* a_base, const u8* b_base, u32 index) const {
        return {
            a_base, b_base, in_batch(p.a, index), in_batch(p.b, index),
            (Line*)(workspace + p.a_survey.lines) + first_line(p.a_survey, p.feed.a_batched, index),
            (Line*)(workspace + p.b_survey.lines) + first_line(p.b_survey, p.feed.b_batched, index),
        };
    }
};

// The sums of the tile's upper or lower `half`. Tensor cores truncate as they add, so the product of the leading
// slices leaves them after every 64 terms.
DEVICE void sum_tile(f32 (&sums)[SUMS], Pipeline& pipeline, const Arguments& p, Tile tile, int half) {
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
    const Tile* tiles, const __grid_constant__ Arguments p
) {
    const Scheduler scheduler = {p, workspace};
    Control& control = scheduler.control();
    if (SLICES == 2 ? control.not_finite : !control.marked) return;
    run_pipeline(p.feed, tiles, scheduler, [&](Pipeline& pipeline, Tile tile, u32 turn, int warp) {
        f32 sums[SUMS] = {};
        sum_tile(sums, pipeline, p, tile, warp / 4);
        const Factors factors = scheduler.factors(a_base, b_base, tile.index);
        const int top = tile.top + warp * 16, first_mark = (GROUP % CLUSTER * 8 + warp) * PIECES;
        const u32 wanted = SLICES == 2 ? ~0u : scheduler.marks()[turn] >> first_mark;
        u32 unwritten = 0, written = 0;
        int spare = MOST_DOT_PRODUCTS;
        const auto review = [&](Number* piece, int number, int left) {
            if (!(wanted >> number & 1)) return false;
            const bool done = review_piece(piece, factors, top, left, p.epilogue.upper != PRODUCT, spare, status);
            unwritten |= (u32)!done << number;
            written += min(p.out.rows - top, 16) * min(p.out.columns - left, PIECE);
            return done;
        };
        u8* const room = OWN_MEMORY + warp * PIECE_BYTES;
        write_sums<false>(sums, room, c_base, out_base, p, tile.index, top, tile.left / PARTS, review);
        if (THREAD % 32 == 0) {
            if (SLICES == 3) {
                atomicAdd(&control.by_bf16, (u64)written);
                if (unwritten) *status = 1;
            } else {
                if (spare < MOST_DOT_PRODUCTS) atomicAdd(&control.by_dot_products, (u64)(MOST_DOT_PRODUCTS - spare));
                if (unwritten) {
                    atomicOr(scheduler.marks() + turn, (u64)unwritten << first_mark);
                    if (!atomicExch(&control.marked, 1)) *marked = 1;
                }
            }
        }
        __syncwarp();
    });
}
