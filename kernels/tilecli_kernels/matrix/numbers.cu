// Real and complex numbers of the working precision, and the rule that turns a sum into a result.

#ifdef __OPENCL_VERSION__
#define GLOBAL_BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define BOUNDS THREADS
#else
#define GLOBAL_BARRIER() __syncthreads()
// Without a bound, the compiler spends every register on addresses, and too few threads fit to hide their loads.
#define BOUNDS THREADS, RESIDENT_THREADS / THREADS
#define atomic_inc(counter) atomicAdd(counter, 1)
#define atomic_add atomicAdd
#define atomic_max atomicMax
#endif

// This marks a function with loops that only some threads call: inlined, PoCL 3.1 runs it for all of them or for none.
#ifdef POCL_DEVICE_ADDRESS_BITS
#define DIVERGENT __attribute__((noinline))
#else
#define DIVERGENT DEVICE
#endif

#if PARTS == 2
DEVICE Number real_number(Real x) { return number(x, 0); }
DEVICE Real real_part(Number x) { return x.re; }
DEVICE Real magnitude(Number x) { return fabs(x.re) + fabs(x.im); }
DEVICE Number negated(Number x) { return number(-x.re, -x.im); }
DEVICE Number conjugated(Number x, int really) { return number(x.re, really ? -x.im : x.im); }
DEVICE Number plus(Number x, Number y) { return number(x.re + y.re, x.im + y.im); }
DEVICE Number times(Number x, Number y) { return number(fma(x.re, y.re, -x.im * y.im), fma(x.re, y.im, x.im * y.re)); }
DEVICE Number fused(Number x, Number y, Number z) {
    return number(fma(-x.im, y.im, fma(x.re, y.re, z.re)), fma(x.im, y.re, fma(x.re, y.im, z.im)));
}
// A real factor scales each part, so an infinite part does not reach the other.
DEVICE Number scaled(Number by, Number x) { return by.im == 0 ? number(by.re * x.re, by.re * x.im) : times(by, x); }
#else
DEVICE Number real_number(Real x) { return x; }
DEVICE Real real_part(Number x) { return x; }
DEVICE Real magnitude(Number x) { return fabs(x); }
DEVICE Number negated(Number x) { return -x; }
DEVICE Number conjugated(Number x, int really) { return x; }
DEVICE Number plus(Number x, Number y) { return x + y; }
DEVICE Number times(Number x, Number y) { return x * y; }
DEVICE Number fused(Number x, Number y, Number z) { return fma(x, y, z); }
DEVICE Number scaled(Number by, Number x) { return by * x; }
#endif

DEVICE Real part_of(Number x, int part) { return ((const Real*)&x)[part]; }
DEVICE bool is_finite(Real x) { return x - x == 0; }

// The reciprocal is NaN where it would be too small to hold full precision.
DEVICE Number reciprocal(Number pivot) {
    return magnitude(pivot) < LARGEST_PIVOT ? quotient(real_number(1), pivot) : real_number(as_float(0x7fc00000u));
}

// Strides count elements. An element is stored if its column is at most `reach` past its row; one that is not counts
// as 1 on a `unit` diagonal and as 0 elsewhere.
typedef struct {
    i64 start, batch, row, column;
    i32 rows, columns, reach, unit, conjugated, unused;
} Matrix;

// What lies above the result's diagonal.
enum { PRODUCT, UNUSED, ZEROS, ADDEND, MIRRORED };

typedef struct {
    i32 upper, hermitian, adds, unused;
    Real alpha[2], beta[2];
} Epilogue;

DEVICE Matrix in_batch(Matrix m, i64 index) {
    m.start += index * m.batch;
    return m;
}

DEVICE i64 place(Matrix m, int row, int column) { return m.start + row * m.row + column * m.column; }

DEVICE bool runs_by_rows(Matrix m) {
    return m.columns > 1 && (m.column < 0 ? -m.column : m.column) <= (m.row < 0 ? -m.row : m.row);
}

DEVICE Number apply_epilogue(Epilogue f, Number sum, Number c, bool on_diagonal) {
    Number value = scaled(number(f.alpha[0], f.alpha[1]), sum);
    if (f.adds) value = plus(value, scaled(number(f.beta[0], f.beta[1]), c));
    return f.hermitian && on_diagonal ? real_number(real_part(value)) : value;
}

// The elements of a tile that one thread moves: it starts at (row, column) and steps by (down, across), so that
// neighbouring threads touch neighbouring addresses.
typedef struct { int row, column, down, across; } Walk;

DEVICE Walk walk(bool by_rows, int height, int width, int thread, int threads) {
    Walk w;
    w.row = by_rows ? thread / width : thread % height;
    w.column = by_rows ? thread % width : thread / height;
    w.down = by_rows ? threads / width : 0;
    w.across = by_rows ? 0 : threads / height;
    return w;
}
