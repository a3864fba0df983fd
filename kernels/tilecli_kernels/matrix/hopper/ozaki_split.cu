// Writes a matrix as planes of bytes: for each modulus and form its residues, or with no MODULI its magnitudes in fp8.
//
// A thread takes every eighth of a row's 128 terms, so that a warp reads whole sectors whichever way the matrix runs.
// It stores them side by side: both factors have the same order, and their sums are exact in any.

typedef struct { Matrix m; i64 line, plane; } Arguments;

template <typename Byte> DEVICE void write_bytes(u8* to, Byte byte) {
    u32 bytes[4][4];
    UNROLL for (int n = 0; n < 16; n++) bytes[n / 4][n % 4] = byte(n);
    *(uint4*)to = make_uint4(packed(bytes[0]), packed(bytes[1]), packed(bytes[2]), packed(bytes[3]));
}

#if MODULI
// A whole number as high * 2**62 + low. Up to 16 moduli, `low` holds it all.
#define LONG (MODULI > 16)
struct Whole { i64 low; i32 high; };

DEVICE Whole nearest_whole(f64 x) {
    const f64 high = LONG ? rint(x * 0x1p-62) : 0.0;
    return {__double2ll_rn(LONG ? fma(high, -0x1p62, x) : x), (i32)high};
}

DEVICE void write_planes(u8* to, const Number (&values)[16], const Line& line, int first, const Arguments& p) {
    const f64 scale = 1 / unit_of(line, LONGEST_LINE);
    Whole whole[16][PARTS];
    UNROLL for (int n = 0; n < 16; n++) UNROLL for (int part = 0; part < PARTS; part++) {
        const f64 value = part_of(conjugated(values[n], p.m.conjugated), part);
        whole[n][part] = nearest_whole(first + 8 * n == line.apart ? 0.0 : scale * value);
    }
    UNROLL for (int form = 0; form < FORMS; form++) {
        u64 low[16];
        u32 high[16];
        UNROLL for (int n = 0; n < 16; n++) {
            const Whole x = whole[n][form % PARTS], y = form < PARTS ? Whole{0, 0} : whole[n][PARTS - 1];
            low[n] = LOW_BIAS + x.low + y.low, high[n] = HIGH_BIAS + x.high + y.high;
        }
        ROLLED for (int index = 0; index < MODULI; index++) {
            const Modulus m = moduli[index];
            const u32 bias = LONG ? m.bias : dot_of_bytes(HIGH_BIAS, m.powers[2], m.bias);
            write_bytes(to + (index * FORMS + form) * p.plane, [&](int n) {
                const u32 sum = dot_of_bytes(low[n] >> 32, m.powers[1], dot_of_bytes(low[n], m.powers[0], bias));
                return reduced(LONG ? dot_of_bytes(high[n], m.powers[2], sum) : sum, m);
            });
        }
    }
}
#else
// e5m2 is the high byte of f16. Rounding down keeps the product a lower bound.
DEVICE void write_planes(u8* to, const Number (&values)[16], const Line& line, int, const Arguments&) {
    const f64 scale = line.norm > 0 ? SCALED_NORM / line.norm : 0.0;
    write_bytes(to, [&](int n) {
        const f32 re = scale * part_of(values[n], 0), im = scale * part_of(values[n], PARTS - 1);
        u16 half;
        asm("cvt.rz.f16.f32 %0, %1;" : "=h"(half) : "f"(fmin(PARTS == 2 ? sqrt(re * re + im * im) : fabs(re), 6e4f)));
        return (u32)half >> 8;
    });
}
#endif

// A thread block takes `STRIPS` tiles that lie side by side.
KERNEL(THREADS) void ozaki_split(
    const u8* base, const Line* lines, u8* planes, const Control* control, const Arguments p
) {
    if (!MODULI && !control->uneven) return;
    const u32 strips = (p.line / 128 + STRIPS - 1) / STRIPS;
    const int row = GROUP / strips * (THREADS / 8) + THREAD / 8, begin = GROUP % strips * STRIPS * 128;
    if (row >= p.m.rows) return;
    ROLLED for (int left = begin; left < begin + STRIPS * 128 && left < p.line; left += 128) {
        // The product uses a triangle's terms up to the end of the tile on the diagonal.
        if (p.m.reach <= 0 && left / TILE_ROWS > row / TILE_ROWS) return;
        const int first = left + THREAD % 8;
        Number values[16];
        UNROLL for (int n = 0, k = first; n < 16; n++, k += 8) {
            values[n] = element(PORT_A, base, p.m, row, k, place(p.m, row, k));
        }
        const Line line = lines[row];
        write_planes(planes + row * p.line + left + THREAD % 8 * 16, values, line, first, p);
    }
}
