// Finds each row's `Line` and band. `lines` has room for whole thread blocks.

// `bands` is their place in the workspace. A band counts pairs of terms, as the TMA pipeline does.
typedef struct { Matrix m; i64 bands; } Arguments;

#define LINES 16
#define ACROSS (THREADS / LINES)

KERNEL(THREADS) void ozaki_measure(const u8* base, Line* lines, u8* workspace, const Arguments p) {
    SHARED Totals shares[ACROSS][LINES + 1];
    SHARED f64 part_shares[PARTS][ACROSS][LINES + 1];
    const Matrix m = p.m;
    const Walk w = walk(runs_by_rows(m), LINES, ACROSS, THREAD, THREADS);
    // A triangle's longest rows start first.
    const int row = (gridDim.x - 1 - GROUP) * LINES + w.row;
    const int terms = row >= m.rows ? 0 : m.reach <= 0 ? row + 1 : m.columns;
    Totals totals = NO_TOTALS;
    f64 parts[PARTS] = {};
    constexpr int at_once = 8 / PARTS;
    ROLLED for (int first = w.column; first < terms; first += at_once * ACROSS) {
        Number x[at_once];
        UNROLL for (int n = 0, k = first; n < at_once; n++, k += ACROSS) {
            x[n] = element(PORT_A, base, m, row, k, place(m, row, k));
        }
        UNROLL for (int n = 0, k = first; n < at_once; n++, k += ACROSS) {
            totals.add_term(x[n], k);
            if (PARTS == 2) UNROLL for (int part = 0; part < PARTS; part++) parts[part] += fabs(part_of(x[n], part));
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

    Line line = line_of(totals);
    if (PARTS == 2 && line.norm > 0) {
        if (line.apart >= 0) {
            const Number peak = element(PORT_A, base, m, row, line.apart, place(m, row, line.apart));
            UNROLL for (int part = 0; part < PARTS; part++) parts[part] -= fabs(part_of(peak, part));
        }
        // The parts share a unit, which would drown a faint one, such as the step in complex-step differentiation.
        const f64 fainter = fmin(parts[0], parts[PARTS - 1]), penalty = line.spread * line.norm / (16 * fainter);
        if (fainter > 0) line.penalty = penalty < 0x1p30 ? fmax(penalty, 1.0) : as_float(0x7f800000);
    }
    lines[row] = line;
    if (!is_even(line, m.columns)) ((Control*)workspace)->uneven = 1;
}
