// a X = I by forward substitution, in place. Step k finishes row k of X and subtracts it from the rows below. It is the
// last to need column k of a, whose registers then go to column k of X.

KERNEL(THREADS) void inverse_in_registers(
    GLOBAL const u8* a_base, GLOBAL u8* out_base, GLOBAL u8* status, const Arguments p
) {
    // Steps take turns in two pairs of buffers, so each needs only one barrier.
    SHARED Number lines[4 * SUBGROUPS * PADDED];
    const Seat seat = seat_in(p.out);
    Number held[TRIANGLE];
    UNROLL for (int r = 0; r < HELD; r++) UNROLL for (int c = 0; c < HELD; c++) {
        if (c <= r) held[AT(r, c)] = load_element(a_base, p.a, seat, p.count, r, c);
    }
    bool failed = false;
    UNROLL for (int block = 0; block < HELD; block++) ROLLED for (int step = 0; step < SIDE; step++) {
        LOCAL Number* const column = lines + (step % 2 * 2 * SUBGROUPS + THREAD / SUBGROUP) * PADDED;
        LOCAL Number* const row = column + SUBGROUPS * PADDED;
        share_column(held, column, seat, block, step);
        if (seat.column == step) {
            UNROLL for (int r = 0; r < HELD; r++) if (r >= block) {
                held[AT(r, block)] = real_number(r == block && seat.row == step);
            }
        }
        if (seat.row == step) {
            UNROLL for (int c = 0; c < HELD; c++) if (c <= block) row[c * SIDE + seat.column] = held[AT(block, c)];
        }
        BARRIER();
        const Number pivot = column[block * SIDE + step], scale = quotient(real_number(1), pivot);
        failed |= magnitude(pivot) == 0;
        Number left[HELD];
        UNROLL for (int r = 0; r < HELD; r++) if (r >= block) left[r] = negated(column[r * SIDE + seat.row]);
        UNROLL for (int c = 0; c < HELD; c++) if (c < block || (c == block && seat.column <= step)) {
            const Number known = scaled(scale, row[c * SIDE + seat.column]);
            if (seat.row == step) held[AT(block, c)] = known;
            UNROLL for (int r = 0; r < HELD; r++) if (r > block || (r == block && seat.row > step)) {
                held[AT(r, c)] = fused(left[r], known, held[AT(r, c)]);
            }
        }
    }
    if (failed) *status = 1;
    store_triangle(held, out_base, p.out, seat, p.count);
}
