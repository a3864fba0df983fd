// What the kernels of a split product share: their arguments, and the factors as they lie.

// `marks` and `dots` are places in the workspace. Each has an entry for each tile of the list.
typedef struct {
    Matrix a, b, c, out;
    Epilogue epilogue;
    Survey a_survey, b_survey;
    i64 marks, dots;
    i32 aligned, a_batched, b_batched, unused;
} Product;

// A result that is to be formed again as a dot product. Its addend is saved, as c may be out.
typedef struct __align__(16) { i32 index, row, column, unused; Number addend; } Doubt;

// One matrix of the batch.
struct Factors {
    const u8 *a_base, *b_base;
    Matrix a, b;
    const Line *rows, *columns;

    __device__ Factors(const u8* a_base, const u8* b_base, const u8* workspace, const Product& p, u32 index)
        : a_base(a_base), b_base(b_base), a(in_batch(p.a, index)), b(in_batch(p.b, index)),
          rows((const Line*)(workspace + p.a_survey.lines) + index * p.a_batched * p.a_survey.count),
          columns((const Line*)(workspace + p.b_survey.lines) + index * p.b_batched * p.b_survey.count) {}

    // The terms of a result outside [x, y) are zeros.
    __device__ int2 overlap(int row, int column) const {
        const Band x = rows[row].band, y = columns[column].band;
        return make_int2(max(first_term(x), first_term(y)) / PARTS, (min(x.end, y.end) + PARTS - 1) / PARTS);
    }

    __device__ Number term(int row, int column, int k) const {
        const Number x = element(PORT_A, a_base, a, row, k, place(a, row, k));
        const Number y = get(PORT_B, b_base, place(b, k, column));
        return fused(conjugated(x, a.conjugated), conjugated(y, b.conjugated), real_number(0));
    }

    // The sum of every `step`th term of a result in [first, end), with AT_ONCE pairs of loads in flight.
    template <int AT_ONCE> __device__ Number sum(int row, int column, int first, int end, int step) const {
        Number total = real_number(0);
        ROLLED for (; first < end; first += step * AT_ONCE) {
            Number x[AT_ONCE] = {}, y[AT_ONCE] = {}, part = real_number(0);
            UNROLL for (int n = 0, k = first; n < AT_ONCE; n++, k += step) if (k < end) {
                x[n] = element(PORT_A, a_base, a, row, k, place(a, row, k));
                y[n] = get(PORT_B, b_base, place(b, k, column));
            }
            UNROLL for (int n = 0; n < AT_ONCE; n++) {
                part = fused(conjugated(x[n], a.conjugated), conjugated(y[n], b.conjugated), part);
            }
            total = plus(total, part);
        }
        return total;
    }
};
