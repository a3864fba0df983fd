// A product, or with SOLVING a solve, whose a has at most ORDER columns and is general or lower triangular. A thread
// keeps one column of b in registers, and its neighbours share a through the cache.

typedef struct { Matrix a, b, c, out; Finish finish; i64 count; } Arguments;

KERNEL(THREADS) void small_matrices(
    GLOBAL const u8* a_base, GLOBAL const u8* b_base, GLOBAL const u8* c_base, GLOBAL u8* out_base, GLOBAL u8* alarm,
    const Arguments p
) {
    const i64 own = (i64)GROUP * THREADS + THREAD;
    if (own >= p.count) return;
    const i64 index = p.count >> 32 ? own / p.out.columns : (u32)own / (u32)p.out.columns;
    const int column = own - index * p.out.columns;
    const Matrix a = in_batch(p.a, index), b = in_batch(p.b, index), out = in_batch(p.out, index);
#define A(row, k) conjugated(get(PORT_A, a_base, place(a, row, k)), a.conjugated)

    Number x[ORDER];
    UNROLL for (int k = 0; k < ORDER; k++) {
        x[k] = k < a.columns ? conjugated(get(PORT_B, b_base, place(b, k, column)), b.conjugated) : real_number(0);
    }
#if SOLVING
    UNROLL for (int row = 0; row < ORDER; row++) if (row < a.rows) {
        x[row] = scaled(number(p.finish.alpha[0], p.finish.alpha[1]), x[row]);
        UNROLL for (int k = 0; k < row; k++) x[row] = fused(negated(A(row, k)), x[k], x[row]);
        if (!a.unit) {
            const Number pivot = A(row, row);
            if (magnitude(pivot) == 0) *alarm = 1;
            x[row] = quotient(x[row], pivot);
        }
    }
    UNROLL for (int row = 0; row < ORDER; row++) if (row < a.rows) put(out_base, place(out, row, column), x[row]);
#else
    for (int row = 0; row < a.rows; row++) {
        const int stored = min(a.columns, row + a.reach + 1);
        Number sum = real_number(0);
        UNROLL for (int k = 0; k < ORDER; k++) {
            if (k < stored) sum = fused(A(row, k), x[k], sum);
            else if (a.unit && k == row) sum = plus(sum, x[k]);
        }
        const Number addend = p.finish.adds ? get(PORT_C, c_base, place(in_batch(p.c, index), row, column)) : sum;
        put(out_base, place(out, row, column), finished(p.finish, sum, addend, false));
    }
#endif
}
