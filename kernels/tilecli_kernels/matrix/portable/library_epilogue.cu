// Applies the epilogue in place to what a library's routine wrote, moving as few bytes as can be. It stores an element
// again only if it is a NaN, which a library spells its own way, and fills the half above a triangle with zeros or its
// mirror image.

typedef struct { Matrix out; Epilogue epilogue; } Arguments;

#define HELD (SIDE * SIDE / THREADS)

KERNEL(THREADS) void library_epilogue(GLOBAL u8* base, const Arguments p) {
    SHARED Number tile[SIDE * (SIDE + 1)];
    SHARED int suspect;
    const u32 strips = (p.out.columns + SIDE - 1) / SIDE, blocks = (p.out.rows + SIDE - 1) / SIDE, block_id = GROUP;
    const int top = block_id / strips % blocks * SIDE, left = block_id % strips * SIDE;
    const bool whole = p.epilogue.upper == PRODUCT;
    if (!whole && left > top) return;
    const Matrix out = in_batch(p.out, block_id / strips / blocks);
    const Walk w = tile_walk(out, SIDE, SIDE);
#define EACH_HELD UNROLL for (int n = 0, i = w.row, j = w.column; n < HELD; n++, i += w.down, j += w.across)
#define ABOVE (left + i < top + j && top + j < out.rows)

    // A triangle is that of a a'. A NaN in it implies that one of its two rows' sums of squares is not finite, so the
    // diagonal tells whether the tile has to be read at all.
    if (p.epilogue.upper == ZEROS && (PARTS == 1 || p.epilogue.hermitian)) {
        const int line = min((THREAD % 2 ? top : left) + THREAD / 2 % SIDE, out.rows - 1);
        const Real square = magnitude(get(PORT_OUT, base, place(out, line, line)));
        if (THREAD == 0) suspect = 0;
        BARRIER();
        EACH_HELD if (ABOVE) put(base, place(out, left + i, top + j), real_number(0));
        if (!is_finite(square)) suspect = 1;
        BARRIER();
        if (!suspect) return;
    }
    Number held[HELD];
    fetch(held, SIDE, SIDE, PORT_OUT, base, out, top, left);
    EACH_HELD if (magnitude(held[n]) != magnitude(held[n]) && (whole || left + j <= top + i)) {
        put(base, place(out, top + i, left + j), held[n]);
    }
    if (whole) return;
    stash(held, SIDE, SIDE, out, tile, SIDE + 1);
    BARRIER();
    EACH_HELD if (ABOVE) {
        const Number image = conjugated(tile[j * (SIDE + 1) + i], p.epilogue.hermitian);
        put(base, place(out, left + i, top + j), p.epilogue.upper == MIRRORED ? image : real_number(0));
    }
}
