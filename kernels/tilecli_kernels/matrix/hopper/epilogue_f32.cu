// How a warp writes the 16 rows of SUMS that tensor cores leave it: 32 reals wide at a time, staged in shared memory.

#define SUMS (COLUMNS / 2)
#define PIECE_REALS (COLUMNS < 32 ? COLUMNS : 32)
#define PIECES (COLUMNS / PIECE_REALS)
#define PIECE (PIECE_REALS / PARTS)
#define PIECE_LINE (34 / PARTS)
#define PIECE_BYTES (16 * 34 * 4)

// The sums stay in registers only under constant indices, hence the test of each turn.
DEVICE void stage_piece(Number* piece, const f32 (&sums)[SUMS], int turn) {
    __syncwarp();
    UNROLL for (int n = 0; n < SUMS; n += 2) if (n / 16 == turn) {
        f32* const pair = (f32*)piece + (THREAD % 32 / 4 + n / 2 % 2 * 8) * 34 + n % 16 / 4 * 8 + THREAD % 4 * 2;
        *(float2*)pair = make_float2(sums[n], sums[n + 1]);
    }
    __syncwarp();
}

// Writes a whole piece, or what lies opposite it, in stores of RUN elements along its rows or its columns.
DEVICE void write_runs(
    const Number* piece, bool by_rows, u8* out_base, i64 corner, i64 line_step, Epilogue f, int kind
) {
    const int shift = by_rows ? __ffs(PIECE / RUN) - 1 : __ffs(16 / RUN) - 1;
    UNROLL for (int run = THREAD % 32, turn = 0; turn < PIECE / 2 / RUN; run += 32, turn++) {
        const int line = run >> shift, first = (run - (line << shift)) * RUN;
        Number values[RUN] = {};
        if (kind != ZEROS) {
            if (by_rows) UNROLL for (int n = 0; n < RUN; n++) values[n] = piece[line * PIECE_LINE + first + n];
            else UNROLL for (int n = 0; n < RUN; n++) values[n] = piece[(first + n) * PIECE_LINE + line];
            const Number alpha = number(f.alpha[0], f.alpha[1]);
            UNROLL for (int n = 0; n < RUN; n++) {
                values[n] = conjugated(scaled(alpha, values[n]), kind == MIRRORED && f.hermitian);
            }
        }
        put_run(out_base, corner + line * line_step + first, values);
    }
}

DEVICE void write_piece(
    Number* piece, const u8* c_base, u8* out_base, Matrix c, Matrix out, Epilogue f, bool aligned, int top, int left
) {
    f.upper = UPPER, f.adds = ADDS;
    const int lane = THREAD % 32;
    const bool whole = top + 16 <= out.rows && left + PIECE <= (f.upper == PRODUCT ? out.columns : top);
    if (whole && aligned && !f.adds && f.upper != ADDEND) {
        const bool by_rows = out.column == 1;
        const i64 line = by_rows ? out.row : out.column;
        write_runs(piece, by_rows, out_base, place(out, top, left), line, f, PRODUCT);
        if (f.upper > UNUSED) write_runs(piece, !by_rows, out_base, place(out, left, top), line, f, f.upper);
        return;
    }
    Walk w = walk(runs_by_rows(out), 16, PIECE, lane, 32);
    if (f.upper == PRODUCT && !f.adds) {
        const int rows = out.rows - top - w.row, columns = out.columns - left - w.column;
        const Number alpha = number(f.alpha[0], f.alpha[1]), *sum = piece + w.row * PIECE_LINE + w.column;
        i64 at = place(out, top + w.row, left + w.column);
        UNROLL for (int n = 0; n < PIECE / 2; n++, sum += w.down * PIECE_LINE + w.across) {
            if (n * w.down < rows && n * w.across < columns) put(out_base, at, scaled(alpha, *sum));
            at += w.down * out.row + w.across * out.column;
        }
        return;
    }
    const auto row = [&](int n) { return top + w.row + n * w.down; };
    const auto column = [&](int n) { return left + w.column + n * w.across; };
    const auto inside = [&](int n) {
        return whole || (row(n) < out.rows && column(n) < out.columns && (f.upper == PRODUCT || column(n) <= row(n)));
    };
    const auto staged = [&](int n) -> Number& { return piece[(row(n) - top) * PIECE_LINE + column(n) - left]; };
    Number values[PIECE / 2], addends[PIECE / 2];
    i64 at = place(out, row(0), column(0)), step = w.down * out.row + w.across * out.column;
    const i64 c_at = place(c, row(0), column(0)), c_step = w.down * c.row + w.across * c.column;
    UNROLL for (int n = 0; n < PIECE / 2; n++) {
        addends[n] = f.adds && inside(n) ? get(PORT_C, c_base, c_at + n * c_step) : real_number(0);
    }
    UNROLL for (int n = 0; n < PIECE / 2; n++, at += step) {
        values[n] = apply_epilogue(f, staged(n), addends[n], row(n) == column(n));
        if (inside(n)) put(out_base, at, values[n]);
    }
    if (f.upper <= UNUSED) return;

    UNROLL for (int n = 0; n < PIECE / 2; n++) staged(n) = values[n];
    __syncwarp();
    w = walk(!runs_by_rows(out), 16, PIECE, lane, 32);
    at = place(out, column(0), row(0)), step = w.down * out.column + w.across * out.row;
    UNROLL for (int n = 0; n < PIECE / 2; n++) {
        values[n] = f.upper == MIRRORED ? conjugated(staged(n), f.hermitian) : real_number(0);
    }
    if (f.upper == ADDEND) UNROLL for (int n = 0; n < PIECE / 2; n++) {
        if (inside(n)) values[n] = get(PORT_C, c_base, place(c, column(n), row(n)));
    }
    UNROLL for (int n = 0; n < PIECE / 2; n++, at += step) {
        if (whole || (row(n) < out.rows && column(n) < row(n))) put(out_base, at, values[n]);
    }
}

// `review(piece, turn, left)` may change a staged piece, and says whether to write it. Where `room` holds ALL the
// pieces, staging them at once frees the sums' registers.
template <bool ALL, typename Arguments, typename Review> DEVICE void write_sums(
    const f32 (&sums)[SUMS], u8* room, const u8* c_base, u8* out_base, const Arguments& p, u32 index, int top, int left,
    Review review
) {
    const Matrix c = in_batch(p.c, index), out = in_batch(p.out, index);
    const auto piece_of = [&](int turn) { return (Number*)(room + ALL * turn * PIECE_BYTES); };
    if (ALL) UNROLL for (int turn = 0; turn < PIECES; turn++) stage_piece(piece_of(turn), sums, turn);
    constexpr int at_once = ALL ? PIECES : 1;
    _Pragma("unroll at_once") for (int turn = 0; turn < PIECES; turn++, left += PIECE) {
        if (top >= out.rows || left >= out.columns || (UPPER != PRODUCT && left >= top + 16)) break;
        Number* const piece = piece_of(turn);
        if (!ALL) stage_piece(piece, sums, turn);
        const bool wanted = review(piece, turn, left);
        __syncwarp();
        if (wanted) write_piece(piece, c_base, out_base, c, out, p.epilogue, p.aligned, top, left);
    }
}
