// Writes the residues of a matrix in whole units, as a plane of bytes for each form and modulus, and one of steps.
//
// A thread takes every eighth of a row's 128 terms, so that a warp reads whole sectors whichever way the matrix runs.
// It stores them side by side: both factors have the same order, and their sums are exact in any.

typedef struct { Matrix m; i64 line, plane; } Arguments;

template <typename Byte> DEVICE void write_bytes(u8* to, Byte byte) {
    u32 bytes[4][4];
    UNROLL for (int n = 0; n < 16; n++) bytes[n / 4][n % 4] = byte(n);
    *(uint4*)to = make_uint4(packed(bytes[0]), packed(bytes[1]), packed(bytes[2]), packed(bytes[3]));
}

KERNEL(THREADS) void split_residues(const u8* base, const Line* lines, u8* planes, const Arguments p) {
    const u32 strips = p.line / 128;
    const int row = GROUP / strips * (THREADS / 8) + THREAD / 8, left = GROUP % strips * 128;
    // The product uses a triangle's terms up to the end of the tile on the diagonal.
    if (row >= p.m.rows || (p.m.reach <= 0 && left / TILE_ROWS > row / TILE_ROWS)) return;
    Number values[16];
    UNROLL for (int n = 0, k = left + THREAD % 8; n < 16; n++, k += 8) {
        values[n] = element(PORT_A, base, p.m, row, k, place(p.m, row, k));
    }
    const f64 scale = 1 / lines[row].unit;
    i64 whole[16][PARTS];
    UNROLL for (int n = 0; n < 16; n++) UNROLL for (int part = 0; part < PARTS; part++) {
        whole[n][part] = __double2ll_rn(scale * part_of(conjugated(values[n], p.m.conjugated), part));
    }
    u8* to = planes + row * p.line + left + THREAD % 8 * 16;
    const f32 per_step = 1 / step_for(p.m.columns);
    write_bytes(to + FORMS * MODULI * p.plane, [&](int n) {
        const f32 re = whole[n][0], im = whole[n][PARTS - 1];
        return min((u32)(per_step * (PARTS == 2 ? sqrt(re * re + im * im) : fabs(re))), 255u);
    });
    UNROLL for (int form = 0; form < FORMS; form++) {
        u64 positive[16];
        UNROLL for (int n = 0; n < 16; n++) {
            positive[n] = BIAS + (form < PARTS ? whole[n][form % PARTS] : whole[n][0] + whole[n][PARTS - 1]);
        }
        ROLLED for (int index = 0; index < MODULI; index++, to += p.plane) {
            const Modulus m = moduli[index];
            write_bytes(to, [&](int n) {
                const u32 low = dot_of_bytes(positive[n], m.powers[0], m.bias);
                return reduced(dot_of_bytes(positive[n] >> 32, m.powers[1], low), m);
            });
        }
    }
}
