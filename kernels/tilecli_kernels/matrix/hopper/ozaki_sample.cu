// Tries a few elements of the result, so that data which residues cannot serve are seen in microseconds.
//
// A thread block takes one row of a and one of b's transpose. The samples lie in PLACES scattered over the result, each
// with NEIGHBOURS that share their memory transactions. A place votes against if one of its samples needs lines of
// more than `longest` units. A `longest` of 0 asks for even lines.

typedef struct { Matrix a, b; f64 longest; } Arguments;

#define AT_ONCE (8 / PARTS)

struct Sample { Totals a, b; f64 g; };

// Each place stands for an equal share of the work, most of which lies in a triangle's last rows.
DEVICE int sampled_row(Matrix m, int place) {
    const f32 share = (place + 0.5f) / PLACES;
    const int middle = (m.reach <= 0 ? sqrt(share) : share) * m.rows;
    return min(middle / NEIGHBOURS * NEIGHBOURS + (int)GROUP % NEIGHBOURS, m.rows - 1);
}

KERNEL(THREADS) void ozaki_sample(const u8* a_base, const u8* b_base, u8* votes, const Arguments p) {
    SHARED Sample shares[THREADS];
    const int own = GROUP / NEIGHBOURS, terms = p.a.columns;
    const int i = sampled_row(p.a, own), j = sampled_row(p.b, (13 * own + 5) % PLACES);
    Sample sample = {NO_TOTALS, NO_TOTALS, 0};
    ROLLED for (int first = THREAD; first < terms; first += AT_ONCE * THREADS) {
        Number x[AT_ONCE], y[AT_ONCE];
        UNROLL for (int n = 0, k = first; n < AT_ONCE; n++, k += THREADS) {
            x[n] = element(PORT_A, a_base, p.a, i, k, place(p.a, i, k));
            y[n] = element(PORT_B, b_base, p.b, j, k, place(p.b, j, k));
        }
        UNROLL for (int n = 0, k = first; n < AT_ONCE; n++, k += THREADS) {
            sample.g = fma(sample.a.add_term(x[n], k), sample.b.add_term(y[n], k), sample.g);
        }
    }
    ROLLED for (int half = THREADS / 2; half > 0; half /= 2) {
        if (THREAD >= half && THREAD < 2 * half) shares[THREAD] = sample;
        BARRIER();
        if (THREAD < half) {
            const Sample other = shares[THREAD + half];
            sample.a.add(other.a), sample.b.add(other.b), sample.g += other.g;
        }
    }
    if (THREAD > 0) return;
    const Line row = line_of(sample.a), column = line_of(sample.b);
    const f64 needed = rounding_error(row, column) * LEAST_RATIO * rsqrt((f32)terms) * row.norm * column.norm;
    // A sum without terms may lie outside the bands, where it costs nothing.
    const bool fits = sample.g == 0 || needed <= p.longest * sample.g;
    if (p.longest ? !fits : !(is_even(row, terms) && is_even(column, terms))) votes[own] = 1;
}
