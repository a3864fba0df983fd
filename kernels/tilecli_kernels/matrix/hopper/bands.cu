// Cholesky factors of sparse matrices are banded, and a tile need not multiply the zeros outside its lines' band.

// The range of K that holds the nonzeros of some lines. It starts as zeros, which is empty, and only grows.
typedef struct { u32 from_end, end; } Band;

#define BAND_LINES 256
#define FAR 0x7fffffff

DEVICE int first_term(Band band) { return FAR - band.from_end; }

DEVICE void widen(GLOBAL Band* band, int first, int end) {
    atomic_max(&band->from_end, (u32)(FAR - first));
    atomic_max(&band->end, (u32)end);
}

// Narrows a range of K to whole stages in both bands, which may leave it empty.
DEVICE void narrow_to_bands(i32* begin, i32* end, Band a, Band b) {
    const int first = max(*begin, max(first_term(a), first_term(b))), last = min(*end, (int)min(a.end, b.end));
    *begin = first < last ? first / 64 * 64 : 0;
    *end = first < last ? last : 0;
}
