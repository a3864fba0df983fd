// out = alpha a b + beta c for small matrices of 16-bit elements, which would leave gemm_f16.cu's tiles mostly empty.
//
// A subgroup of warps sums SIDE x SIDE results, 16 rows each, SIDE terms at a time. Nothing is pipelined: other thread
// blocks on the multiprocessor hide the loads. Both factors are read as (lines, K), that is, a's rows and b's columns.

// `side` is 1 for a lower triangular a and -1 for an upper.
typedef struct { Matrix a, b, c, out; Epilogue epilogue; i64 tiles; i32 side, aligned; } Arguments;

#define SUBGROUP (2 * SIDE)
#define MEMBER (THREAD % SUBGROUP)

// A tile runs the way its matrix does, is copied AT_ONCE elements at a time, and is padded to spread over the banks.
template <bool K_MAJOR, int AT_ONCE> struct __align__(16) Tile {
    u16 elements[SIDE][SIDE + 8];

    // Leaves out the fragments in a triangle's empty half.
    __device__ void load(const u8* base, const Matrix& m, int first_line, int first_term, int side) {
        _Pragma("unroll 8") for (int n = 0; n < SIDE * SIDE / AT_ONCE / SUBGROUP; n++) {
            const int outer = MEMBER / (SIDE / AT_ONCE) + n * (SUBGROUP * AT_ONCE / SIDE);
            const int inner = MEMBER % (SIDE / AT_ONCE) * AT_ONCE;
            const int line = first_line + (K_MAJOR ? outer : inner);
            const int term = first_term + (K_MAJOR ? inner : outer);
            const bool stored = line < m.rows && term < m.columns && side * (term / 16 - line / 16) <= 0;
            const u16* const from = (const u16*)base + place(m, line, term);
            if (AT_ONCE == 1) elements[outer][inner] = stored ? *from : 0;
            else asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::
                "r"((u32)__cvta_generic_to_shared(&elements[outer][inner])), "l"(from),
                "r"(stored ? 2 * min(K_MAJOR ? m.columns - term : m.rows - line, AT_ONCE) : 0) : "memory");
        }
    }

    // Of 16 x 16 elements, a thread gets two neighbouring terms from each quarter; the quarters go down, then across.
    __device__ void read(u32 (&pairs)[4], int line, int term) const {
        line += THREAD / 8 % 2 * 8, term += THREAD % 32 / 16 * 8;
        const u16* const from = K_MAJOR ? &elements[line + THREAD % 8][term] : &elements[term + THREAD % 8][line];
#define READ(how) asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
    : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) \
    : "r"((u32)__cvta_generic_to_shared(from)) : "memory")
        if (K_MAJOR) READ("");
        else READ(".trans");
    }
};

struct Tiles { Tile<A_K_MAJOR, A_RUN> a; Tile<B_K_MAJOR, B_RUN> b; };
union Room { Tiles tiles; u8 results[SUBGROUP / 32][PIECES * PIECE_BYTES]; };

DEVICE void mma(f32* sums, const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." FACTORS "." FACTORS ".f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Overwrites what a fragment on the diagonal holds from beyond the triangle.
DEVICE void mask(u32 (&pairs)[4], const Arguments& p) {
    UNROLL for (int n = 0; n < 8; n++) {
        const int beyond = p.side * (n / 4 * 8 + THREAD % 4 * 2 + n % 2 - n / 2 % 2 * 8 - THREAD % 32 / 4);
        const u32 element = p.a.unit && beyond == 0 ? ONE : 0;
        if (beyond > p.a.reach) pairs[n / 2] = __byte_perm(pairs[n / 2], element, n % 2 ? 0x5410 : 0x3254);
    }
}

// Subgroups may have sums of different lengths, so each has a barrier of its own.
DEVICE void await_subgroup() {
    if (SUBGROUP == 32) __syncwarp();
    else if (THREAD < SUBGROUP) asm volatile("bar.sync 1, %0;" :: "n"(SUBGROUP) : "memory");
    else asm volatile("bar.sync 2, %0;" :: "n"(SUBGROUP) : "memory");
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS)
void gemm_f16_small(
    const u8* a_base, const u8* b_base, const u8* c_base, u8* out_base, const __grid_constant__ Arguments p
) {
    __shared__ Room rooms[THREADS / SUBGROUP];
    const u32 strips = (p.out.columns + SIDE - 1) / SIDE, blocks = (p.out.rows + SIDE - 1) / SIDE;
    const u32 tile = GROUP * (THREADS / SUBGROUP) + THREAD / SUBGROUP, index = tile / strips / blocks;
    const int top = tile / strips % blocks * SIDE, left = tile % strips * SIDE, own = MEMBER / 32 * 16;
    if (tile >= p.tiles || (UPPER != PRODUCT && left > top)) return;
    const Matrix a = in_batch(p.a, index), b = in_batch(p.b, index);
    const Matrix b_lines = {b.start, b.batch, b.column, b.row, b.columns, b.rows};
    Room& room = rooms[THREAD / SUBGROUP];
    Tiles& tiles = room.tiles;

    f32 sums[SUMS] = {};
    ROLLED for (int k = p.side < 0 ? top : 0; k < (p.side > 0 ? top + 1 : a.columns); k += SIDE) {
        tiles.a.load(a_base, a, top, k, p.side);
        tiles.b.load(b_base, b_lines, left, k, 0);
        asm volatile("cp.async.wait_all;" ::: "memory");
        await_subgroup();
        UNROLL for (int term = 0; term < SIDE; term += 16) if (p.side * (k + term - top - own) <= 0) {
            u32 from_a[4], from_b[4];
            tiles.a.read(from_a, own, term);
            if (p.side && k + term == top + own) mask(from_a, p);
            UNROLL for (int column = 0; column < SIDE; column += 16) {
                tiles.b.read(from_b, column, term);
                UNROLL for (int n = 0; n < 2; n++) mma(sums + column / 2 + 4 * n, from_a, from_b[n], from_b[n + 2]);
            }
        }
        await_subgroup();
    }
    write_mended<true>(sums, room.results[MEMBER / 32], a_base, b_base, c_base, out_base, p, index, top + own, left);
}
