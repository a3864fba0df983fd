// Turns a warp's staged sums of slices into results, and finds those that lost elements might put outside the bound.
//
// A sum's magnitude is a lower bound on G, the sum of its terms' magnitudes. It is too weak where G is small, and
// now and then by a chance cancellation.

// A lane forms a sum of up to this many terms again by itself.
#define SHORT_SUM 32
// A lane has one column of a piece, and every PARTS-th row.
#define LANE_ELEMENTS (16 / PARTS)

// The least scaled sum at which losses cost under sqrt(K) eps G, which is half of the bound.
DEVICE f32 least_sum(const Line& row, const Line& column, int exponent, f32 root_k) {
    const bool in_row = row.lossy >> SLICES & 1, in_column = column.lossy >> SLICES & 1;
#if SLICES == 2
    // A lost element is off by at most 2**-35 of each element that it meets.
    return PARTS * NORM_UNIT * 0x1p-12f / root_k * (f32)((in_row ? column.norm : 0) + (in_column ? row.norm : 0));
#else
    // Each term is off by at most 2**-73, or by an underflow. That counts only if it is not a subnormal unscaled.
    const int error = in_row || in_column ? -73 : -123;
    return error + exponent >= -150 ? PARTS * root_k * power_of_two(error + 23) : 0.0f;
#endif
}

// Returns a bit for each of this lane's results that is in doubt.
DEVICE u32 review_piece(Number* piece, const Factors& f, int top, int left, bool lower_only, u8* status) {
    const int lane = THREAD % 32, column = left + lane % PIECE, first_row = top + lane / PIECE;
    Number* const own = piece + lane / PIECE * PIECE_LINE + lane % PIECE;
    const Line b_line = f.columns[column];
    const f32 root_k = sqrt((f32)f.a.columns);
    u32 doubtful = 0, selected = 0, overflowed = 0;
    UNROLL for (int n = 0; n < LANE_ELEMENTS; n++) {
        const Line a_line = f.rows[first_row + n * PARTS];
        Number& sum = own[n * PARTS * PIECE_LINE];
        const int exponent = exponent_of(a_line.peak, SLICES) + exponent_of(b_line.peak, SLICES), half = exponent >> 1;
        const f32 size = fmax(fabs(part_of(sum, 0)), fabs(part_of(sum, PARTS - 1)));
        doubtful |= (u32)(size < least_sum(a_line, b_line, exponent, root_k)) << n;
        selected |= (u32)(a_line.selects || b_line.selects) << n;
        sum = scaled(real_number(power_of_two(exponent - half)), scaled(real_number(power_of_two(half)), sum));
        overflowed |= !is_finite(magnitude(sum));
    }
    if (overflowed) *status = 1;

    // A selection has one term, and so comes out correctly rounded.
    for (u32 rest = doubtful | selected; rest; rest &= rest - 1) {
        const int n = __ffs(rest) - 1, row = first_row + n * PARTS;
        const bool inside = row < f.a.rows && column < f.b.columns && !(lower_only && column > row);
        const int2 terms = f.overlap(row, column);
        if (inside && terms.y - terms.x > SHORT_SUM) continue;
        if (inside) own[n * PARTS * PIECE_LINE] = f.sum<4>(row, column, terms.x, terms.y, 1);
        doubtful &= ~(1u << n);
    }
    return doubtful;
}

DEVICE void list_doubts(
    u32 doubtful, Doubt* doubts, Control& control, const u8* c_base, const Product& p, int index, int top, int left
) {
    const int lane = THREAD % 32, column = left + lane % PIECE;
    for (; doubtful; doubtful &= doubtful - 1) {
        const int row = top + lane / PIECE + (__ffs(doubtful) - 1) * PARTS;
        const Number addend = p.epilogue.adds ? get(PORT_C, c_base, place(in_batch(p.c, index), row, column)) : Number();
        doubts[atomicAdd(&control.by_dot_products, 1ull)] = {index, row, column, 0, addend};
    }
}
