// Turns a warp's staged sums of slices into results, and finds those that lost elements might put outside the bound.
//
// A sum's magnitude is a lower bound on G, the sum of its terms' magnitudes. Where that bound is too weak, mostly by
// a chance cancellation, the warp forms the dot product again from the factors themselves.

// Beyond this many dot products for a warp's share of a tile, the tensor cores are quicker.
#define MOST_DOT_PRODUCTS 8
// A lane has one column of a piece, and every PARTS-th row.
#define LANE_ELEMENTS (16 / PARTS)

// A matrix's factors as they lie, and their lines.
struct Factors {
    const u8 *a_base, *b_base;
    Matrix a, b;
    const Line *rows, *columns;

    __device__ Number of_a(int row, int k) const {
        return conjugated(element(PORT_A, a_base, a, row, k, place(a, row, k)), a.conjugated);
    }
    __device__ Number of_b(int k, int column) const {
        return conjugated(get(PORT_B, b_base, place(b, k, column)), b.conjugated);
    }
    // The terms of a result outside [x, y) are zeros.
    __device__ int2 overlap(int row, int column) const {
        const Band x = rows[row].band, y = columns[column].band;
        return make_int2(max(first_term(x), first_term(y)) / PARTS, (min(x.end, y.end) + PARTS - 1) / PARTS);
    }
};

// Every lane of the warp takes part, and gets the sum.
DEVICE Number dot_product(const Factors& f, int row, int column) {
    constexpr int at_once = 16 / PARTS;
    const int2 terms = f.overlap(row, column);
    Number sum = real_number(0);
    ROLLED for (int first = terms.x + THREAD % 32; first < terms.y; first += 32 * at_once) {
        Number x[at_once] = {}, y[at_once] = {}, part = real_number(0);
        UNROLL for (int n = 0, k = first; n < at_once; n++, k += 32) {
            if (k < terms.y) x[n] = f.of_a(row, k), y[n] = f.of_b(k, column);
        }
        UNROLL for (int n = 0; n < at_once; n++) part = fused(x[n], y[n], part);
        sum = plus(sum, part);
    }
    UNROLL for (int distance = 16; distance; distance /= 2) {
        const auto other = [&](int part) { return __shfl_xor_sync(~0u, part_of(sum, part), distance); };
        sum = plus(sum, number(other(0), other(PARTS - 1)));
    }
    return sum;
}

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

// Returns false, and leaves the piece unfinished, if it needs more dot products than the warp has to `spare`.
DEVICE bool review_piece(
    Number* piece, const Factors& f, int top, int left, bool lower_only, int& spare, u8* status
) {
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
    if (!__any_sync(~0u, doubtful | selected)) return true;

    for (u32 rest = doubtful | selected; rest; rest &= rest - 1) {
        const int n = __ffs(rest) - 1, row = first_row + n * PARTS;
        const bool inside = row < f.a.rows && column < f.b.columns && !(lower_only && column > row);
        const int2 terms = f.overlap(row, column);
        if (inside && terms.y - terms.x > 1) continue;
        // With one term or none, this is the correctly rounded result.
        Number& sum = own[n * PARTS * PIECE_LINE] = real_number(0);
        if (inside && terms.y > terms.x) sum = fused(f.of_a(row, terms.x), f.of_b(terms.x, column), sum);
        doubtful &= ~(1u << n);
    }
    const int count = __reduce_add_sync(~0u, __popc(doubtful));
    if (count > spare) return false;
    spare -= count;
    for (u32 lanes; (lanes = __ballot_sync(~0u, doubtful));) {
        const int owner = __ffs(lanes) - 1, n = __ffs(__shfl_sync(~0u, doubtful, owner)) - 1;
        const Number sum = dot_product(f, top + owner / PIECE + n * PARTS, left + owner % PIECE);
        if (lane == owner) own[n * PARTS * PIECE_LINE] = sum, doubtful &= doubtful - 1;
    }
    return true;
}
