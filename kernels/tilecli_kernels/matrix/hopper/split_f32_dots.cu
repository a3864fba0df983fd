// Forms the listed results again, each as a dot product of the factors themselves that a thread block shares.

KERNEL(THREADS) void redo_dot_products(
    const u8* a_base, const u8* b_base, u8* out_base, const u8* workspace, const Doubt* doubts,
    const __grid_constant__ Product p
) {
    SHARED Number shares[THREADS];
    for (u64 number = GROUP; number < ((const Control*)workspace)->by_dot_products; number += gridDim.x) {
        const Doubt doubt = doubts[number];
        const Factors factors(a_base, b_base, workspace, p, doubt.index);
        const int row = doubt.row, column = doubt.column;
        const int2 terms = factors.overlap(row, column);
        shares[THREAD] = factors.sum<8>(row, column, terms.x + THREAD, terms.y, THREADS);
        UNROLL for (int half = THREADS / 2; half; half /= 2) {
            BARRIER();
            if (THREAD < half) shares[THREAD] = plus(shares[THREAD], shares[THREAD + half]);
        }
        if (THREAD == 0) {
            const Matrix out = in_batch(p.out, doubt.index);
            const Number value = apply_epilogue(p.epilogue, shares[0], doubt.addend, row == column);
            put(out_base, place(out, row, column), value);
            if (p.epilogue.upper == MIRRORED && column < row) {
                put(out_base, place(out, column, row), conjugated(value, p.epilogue.hermitian));
            }
        }
        BARRIER();
    }
}
