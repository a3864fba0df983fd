// Adds a 16 x 8 block times an 8 x 8 one on the f64 tensor cores. The lanes of a warp share out the elements.

DEVICE void mma(f64 (&sums)[4], const f64 (&a)[4], f64 b0, f64 b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+d"(sums[0]), "+d"(sums[1]), "+d"(sums[2]), "+d"(sums[3])
        : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b0), "d"(b1));
}
