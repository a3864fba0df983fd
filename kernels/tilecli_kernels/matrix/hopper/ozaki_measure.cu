// Finds each row's `Line` and band. `lines` has room for whole thread blocks.

// `bands` is their place in the workspace. A band counts pairs of terms, as the TMA pipeline does.
typedef struct { Matrix m; i64 bands; } Arguments;

#define LINES 16
#define ACROSS (THREADS / LINES)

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

    __device__ void add(const Totals& other) {
        add(other.peak, other.peak_at);
        sum += other.sum, squares += other.squares, count += other.count;
        first = min(first, other.first), end = max(end, other.end);
    }
};

KERNEL(THREADS) void ozaki_measure(const u8* base, Line* lines, u8* workspace, const Arguments p) {
    SHARED Totals shares[ACROSS][LINES + 1];
    SHARED f64 part_shares[PARTS][ACROSS][LINES + 1];
    const Matrix m = p.m;
    const Walk w = walk(runs_by_rows(m), LINES, ACROSS, THREAD, THREADS);
    // A triangle's longest rows start first.
    const int row = (gridDim.x - 1 - GROUP) * LINES + w.row;
    const int terms = row >= m.rows ? 0 : m.reach <= 0 ? row + 1 : m.columns;
    Totals totals = {0, 0, 0, -1, 0, FAR, 0};
    f64 parts[PARTS] = {};
    constexpr int at_once = 8 / PARTS;
    ROLLED for (int first = w.column; first < terms; first += at_once * ACROSS) {
        Number x[at_once];
        UNROLL for (int n = 0, k = first; n < at_once; n++, k += ACROSS) {
            x[n] = element(PORT_A, base, m, row, k, place(m, row, k));
        }
        UNROLL for (int n = 0, k = first; n < at_once; n++, k += ACROSS) {
            const f64 size = PARTS == 2 ? hypot(part_of(x[n], 0), part_of(x[n], PARTS - 1)) : magnitude(x[n]);
            if (PARTS == 2) UNROLL for (int part = 0; part < PARTS; part++) parts[part] += fabs(part_of(x[n], part));
            totals.add(size, k);
            if (size != 0) totals.count++, totals.first = min(totals.first, k), totals.end = k + 1;
        }
    }
    shares[w.column][w.row] = totals;
    if (PARTS == 2) UNROLL for (int part = 0; part < PARTS; part++) part_shares[part][w.column][w.row] = parts[part];
    BARRIER();
    if (w.column > 0) return;
    for (int n = 1; n < ACROSS; n++) {
        totals.add(shares[n][w.row]);
        if (PARTS == 2) UNROLL for (int part = 0; part < PARTS; part++) parts[part] += part_shares[part][n][w.row];
    }
    if (totals.count) widen((Band*)(workspace + p.bands) + row / BAND_LINES, totals.first / 2, (totals.end + 1) / 2);

    const bool finite = is_finite(totals.peak + totals.sum), apart = totals.peak * totals.peak > totals.squares;
    if (apart && PARTS == 2) {
        const Number peak = element(PORT_A, base, m, row, totals.peak_at, place(m, row, totals.peak_at));
        UNROLL for (int part = 0; part < PARTS; part++) parts[part] -= fabs(part_of(peak, part));
    }
    if (!apart) totals.sum += totals.peak, totals.squares = fma(totals.peak, totals.peak, totals.squares);
    Line line = {0, 0, 1, apart ? totals.peak_at : -1, 0};
    // Within this range, no sum overflows or underflows as it leaves the units.
    if (finite && totals.squares > 0x1p-800 && totals.squares < 0x1p800) {
        line.norm = sqrt(totals.squares), line.spread = totals.sum / line.norm;
        line.root_count = sqrt((f32)(totals.count - apart));
        // The parts share a unit, which would drown a faint one, such as the step in complex-step differentiation.
        const f64 fainter = fmin(parts[0], parts[PARTS - 1]), penalty = totals.sum / (16 * fainter);
        if (PARTS == 2 && fainter > 0) line.penalty = penalty < 0x1p30 ? fmax(penalty, 1.0) : as_float(0x7f800000);
    } else if (!finite || totals.sum != 0) {
        line.penalty = as_float(0x7f800000);
    }
    lines[row] = line;
    const bool even = line.norm == 0 || line.spread >= SURE_EVENNESS * sqrt((f32)m.columns);
    if (!even || line.penalty > 1) ((Control*)workspace)->uneven = 1;
}
