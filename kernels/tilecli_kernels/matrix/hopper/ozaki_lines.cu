// Sums up a line's magnitudes as its `Line`.

// Totals over the magnitudes of some of a row's elements, all but the largest.
struct Totals {
    f64 sum, squares, peak;
    int peak_at, count, first, end;

    // Keeps the larger of the peak and this magnitude, and adds the other, so that no total has to cancel.
    __device__ void add(f64 size, int at) {
        const bool larger = size > peak;
        const f64 smaller = larger ? peak : size;
        sum += smaller, squares = fma(smaller, smaller, squares);
        if (larger) peak = size, peak_at = at;
    }

    // Adds term k of the line, and returns its magnitude.
    __device__ f64 add_term(Number x, int k) {
        const f64 size = PARTS == 2 ? hypot(part_of(x, 0), part_of(x, PARTS - 1)) : magnitude(x);
        add(size, k);
        if (size != 0) count++, first = min(first, k), end = k + 1;
        return size;
    }

    __device__ void add(const Totals& other) {
        add(other.peak, other.peak_at);
        sum += other.sum, squares += other.squares, count += other.count;
        first = min(first, other.first), end = max(end, other.end);
    }
};

#define NO_TOTALS {0, 0, 0, -1, 0, FAR, 0}

DEVICE Line line_of(Totals totals) {
    const bool finite = is_finite(totals.peak + totals.sum), apart = totals.peak * totals.peak > totals.squares;
    if (!apart) totals.sum += totals.peak, totals.squares = fma(totals.peak, totals.peak, totals.squares);
    Line line = {0, 0, 1, apart ? totals.peak_at : -1, 0};
    // Within this range, no sum overflows or underflows as it leaves the units.
    if (finite && totals.squares > 0x1p-800 && totals.squares < 0x1p800) {
        line.norm = sqrt(totals.squares), line.spread = totals.sum / line.norm;
        line.root_count = sqrt((f32)(totals.count - apart));
    } else if (!finite || totals.sum != 0) {
        line.penalty = as_float(0x7f800000);
    }
    return line;
}

// Tells whether the least count of moduli surely serves a line of k terms, beside any other such line.
DEVICE bool is_even(const Line& line, int k) {
    return line.penalty <= 1 && (line.norm == 0 || line.spread >= SURE_EVENNESS * sqrt((f32)k));
}
