// How a thread writes its share of a row of fragments: WIDE pairs of columns, 8 apart.

// `aligned` says that each even element of out's rows may be stored together with the next.
typedef struct { Matrix a, b, c, out; Epilogue epilogue; i64 aligned; } Arguments;

// A product that the Ozaki scheme shares with f64, in blocks of 64 x 64. At `needs` in the workspace, each block has a
// count of the extra moduli that it needs; f64 takes those with more than `extra`. With a `line` of 0, f64 takes all.
typedef struct { Arguments product; i64 needs; i32 line, extra; } Blocks;

DEVICE bool is_left_to_f64(const Blocks& blocks, const u8* workspace, int top, int left) {
    return ((const i32*)(workspace + blocks.needs))[top / 64 * (blocks.line / 64) + left / 64] > blocks.extra;
}

DEVICE void write_row(
    Number (&values)[WIDE][2], const u8* c_base, u8* out_base, const Matrix& c, const Matrix& out, const Arguments& p,
    int row, int column
) {
    const Epilogue& f = p.epilogue;
    const int end = row >= out.rows ? 0 : f.upper == PRODUCT ? out.columns : row + 1;
#define EACH_VALUE UNROLL for (int j = 0; j < WIDE; j++) UNROLL for (int n = 0, at = column + 8 * j; n < 2; n++, at++)
    EACH_VALUE {
        const Number addend = f.adds && at < end ? get(PORT_C, c_base, place(c, row, at)) : real_number(0);
        values[j][n] = apply_epilogue(f, values[j][n], addend, at == row);
    }
    if (p.aligned && column + 8 * (WIDE - 1) + 1 < end) {
        UNROLL for (int j = 0; j < WIDE; j++) put_run(out_base, place(out, row, column) + 8 * j, values[j]);
    } else {
        EACH_VALUE if (at < end) put(out_base, place(out, row, at), values[j][n]);
    }
    if (f.upper <= UNUSED) return;
    EACH_VALUE {
        values[j][n] = f.upper == MIRRORED ? conjugated(values[j][n], f.hermitian) : real_number(0);
        if (f.upper == ADDEND && at < end) values[j][n] = get(PORT_C, c_base, place(c, at, row));
    }
    EACH_VALUE if (at < end - 1) put(out_base, place(out, at, row), values[j][n]);
}
