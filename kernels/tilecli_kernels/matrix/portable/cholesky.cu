// L L' = a + jitter I, right-looking: each column is scaled by its pivot's root, and subtracted from those to its
// right.
//
// The updates are summed from zero, and a block of a's columns joins them only when its turn comes. Subtracted from a
// one by one, each would be rounded at a's scale, and many small ones would all be lost.

// Columns take turns in two buffers, so each needs only one barrier.
#define COLUMN(step) (columns + ((step) % 2 * SUBGROUPS + THREAD / SUBGROUP) * PADDED)

// Finishes column `step` of a block of columns, subtracts it from the rest, and returns its pivot.
DEVICE Real eliminate(Number* held, LOCAL const Number* column, Seat seat, int block, int step) {
    const Real pivot = real_part(column[block * SIDE + step]), root = sqrt(pivot);
    const Number scale = real_number(1 / root);
    Number left[HELD];
    UNROLL for (int r = 0; r < HELD; r++) if (r >= block) left[r] = scaled(scale, column[r * SIDE + seat.row]);
    UNROLL for (int c = 0; c < HELD; c++) if (c > block || (c == block && seat.column > step)) {
        const Number right = negated(conjugated(scaled(scale, column[c * SIDE + seat.column]), 1));
        UNROLL for (int r = 0; r < HELD; r++) if (r >= c) held[AT(r, c)] = fused(left[r], right, held[AT(r, c)]);
    }
    if (seat.column == step) {
        UNROLL for (int r = 0; r < HELD; r++) if (r >= block) held[AT(r, block)] = left[r];
        if (seat.row == step) held[AT(block, block)] = real_number(root);
    }
    return pivot;
}

KERNEL(THREADS) void cholesky_in_registers(
    GLOBAL const u8* a_base, GLOBAL u8* out_base, GLOBAL u8* status, const Arguments p
) {
    SHARED Number columns[2 * SUBGROUPS * PADDED];
    const Seat seat = seat_in(p.out);
    const Number jitter = real_number(seat.row == seat.column ? p.jitter : 0);
    Number held[TRIANGLE], next[HELD];
    UNROLL for (int n = 0; n < TRIANGLE; n++) held[n] = real_number(0);
    UNROLL for (int r = 0; r < HELD; r++) next[r] = load_element(a_base, p.a, seat, p.count, r, 0);
    bool failed = false;
    UNROLL for (int block = 0; block < HELD; block++) {
        next[block] = plus(next[block], jitter);
        UNROLL for (int r = 0; r < HELD; r++) {
            if (r >= block) held[AT(r, block)] = plus(held[AT(r, block)], next[r]);
            if (r > block) next[r] = load_element(a_base, p.a, seat, p.count, r, block + 1);
        }
        ROLLED for (int step = 0; step < SIDE; step++) {
            share_column(held, COLUMN(step), seat, block, step);
            BARRIER();
            const Real pivot = eliminate(held, COLUMN(step), seat, block, step);
            failed |= block * SIDE + step < p.out.rows && !(pivot > 0);
        }
    }
    if (failed && seat.matrix < p.count) *status = 1;
    store_triangle(held, out_base, p.out, seat, p.count);
}
