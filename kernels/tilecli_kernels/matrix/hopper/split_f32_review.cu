// Turns a warp's staged sums of slices into results, and finds those that lost elements might put outside the bound.
//
// A sum's magnitude is a lower bound on G, the sum of its terms' magnitudes. It is too weak where G is small, and
// now and then by a chance cancellation.

// A lane forms a sum of up to this many terms again by itself.
#define SHORT_SUM 32
// A lane has one column of a piece, and every PARTS-th row.
#define LANE_ELEMENTS (16 / PARTS)

// What a result needs to know of one of its two lines.
struct Side {
    int exponent;
    // The least scaled sum at which the other line's losses, meeting this one, cost under half of the bound.
    f32 exposure;
    bool lossy, selects;
};

DEVICE Side side_of(const Line& line, f32 root_k) {
    // An element that f16 loses is off by at most 2**-35 of each element that it meets.
    const f32 exposure = SLICES == 2 ? PARTS * NORM_UNIT * 0x1p-12f * __fdividef((f32)line.norm, root_k) : 0;
    return {exponent_of(line.peak, SLICES), exposure, (line.lossy >> SLICES & 1) != 0, line.selects != 0};
}

DEVICE f32 least_sum(const Side& row, const Side& column, f32 root_k) {
#if SLICES == 2
    return (row.lossy ? column.exposure : 0) + (column.lossy ? row.exposure : 0);
#else
    // Each term is off by at most 2**-73, or by an underflow. That counts only if it is not a subnormal unscaled.
    const int error = row.lossy || column.lossy ? -73 : -123;
    return error + row.exponent + column.exponent >= -150 ? PARTS * root_k * power_of_two(error + 23) : 0.0f;
#endif
}

// Forms again the results that have at most one term, which so come out correctly rounded. Several are read at once,
// from places that are moved inside the matrices, so that no branch keeps their loads apart.
DEVICE void select_terms(Number* own, u32 selected, const Factors& f, int first_row, int column) {
    constexpr int at_once = 8 / PARTS;
    const int j = min(column, f.b.columns - 1);
    ROLLED for (int first = 0; first < LANE_ELEMENTS; first += at_once) {
        Number terms[at_once];
        UNROLL for (int n = 0; n < at_once; n++) {
            const int i = min(first_row + (first + n) * PARTS, f.a.rows - 1), k = min(f.overlap(i, j).x, f.b.rows - 1);
            terms[n] = f.term(i, j, k);
        }
        UNROLL for (int n = 0; n < at_once; n++) {
            if (selected >> first + n & 1) own[(first + n) * PARTS * PIECE_LINE] = terms[n];
        }
    }
}

// Returns a bit for each of this lane's results that is in doubt.
DEVICE u32 review_piece(Number* piece, const Factors& f, int top, int left, bool lower_only, u8* status) {
    const int lane = THREAD % 32, column = left + lane % PIECE, first_row = top + lane / PIECE;
    Number* const own = piece + lane / PIECE * PIECE_LINE + lane % PIECE;
    const f32 root_k = sqrt((f32)f.a.columns);
    // Lanes share out the rows' lines, and nothing is stored until all is loaded, so that no load waits for another.
    const Side own_row = side_of(f.rows[top + lane % 16], root_k), b_side = side_of(f.columns[column], root_k);
    const u32 lossy_rows = __ballot_sync(~0u, own_row.lossy) >> lane / PIECE;
    const u32 selecting_rows = __ballot_sync(~0u, own_row.selects) >> lane / PIECE;
    Number sums[LANE_ELEMENTS];
    UNROLL for (int n = 0; n < LANE_ELEMENTS; n++) sums[n] = own[n * PARTS * PIECE_LINE];
    u32 doubtful = 0, selected = 0, overflowed = 0;
    UNROLL for (int n = 0; n < LANE_ELEMENTS; n++) {
        const int holder = lane / PIECE + n * PARTS;
        const Side a_side = {
            __shfl_sync(~0u, own_row.exponent, holder), __shfl_sync(~0u, own_row.exposure, holder),
            (lossy_rows >> n * PARTS & 1) != 0,
        };
        const int exponent = a_side.exponent + b_side.exponent, half = exponent >> 1;
        const f32 size = fmax(fabs(part_of(sums[n], 0)), fabs(part_of(sums[n], PARTS - 1)));
        doubtful |= (u32)(size < least_sum(a_side, b_side, root_k)) << n;
        selected |= (selecting_rows >> n * PARTS & 1) << n;
        sums[n] = scaled(real_number(power_of_two(exponent - half)), scaled(real_number(power_of_two(half)), sums[n]));
        overflowed |= !is_finite(magnitude(sums[n]));
    }
    UNROLL for (int n = 0; n < LANE_ELEMENTS; n++) own[n * PARTS * PIECE_LINE] = sums[n];
    if (b_side.selects) selected = (1 << LANE_ELEMENTS) - 1;
    if (overflowed) *status = 1;

    if (selected) select_terms(own, selected, f, first_row, column);
    doubtful &= ~selected;
    for (u32 rest = doubtful; rest; rest &= rest - 1) {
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
        const Number addend = ADDS ? get(PORT_C, c_base, place(in_batch(p.c, index), row, column)) : Number();
        doubts[atomicAdd(&control.by_dot_products, 1ull)] = {index, row, column, 0, addend};
    }
}
