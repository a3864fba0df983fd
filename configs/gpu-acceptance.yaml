# yaml-language-server: $schema=batch.schema.json
# Accepts a GPU: tilecli run configs/gpu-acceptance.yaml --keep-going --report node.xml
# --device N picks the card, and --backend opencl tries its OpenCL driver.
# --set changes a size, as in --set n=4095 for a card with little memory.
vars:
  n: 8191             # the side of the elementwise arrays
  order: 4099         # the triangles' order
  columns: 1024       # their right-hand sides
  bench_n: 8192
  bench_order: 4096
defaults: {backend: cuda}
jobs:
  - {op: smoke}

  # Elementwise results are the same on the GPU as on the CPU, over an array far larger than any cache.
  - {name: x, op: gen, shape: "{n}x{n}", dist: edge, seed: 1}
  - {name: y, op: gen, shape: "{n}x{n}", dist: edge, seed: 2}
  - &fma
    name: "gpu-{dtype}"
    op: fma
    inputs: [$x, $y, $x]
    allow_overflow: true
    matrix: &types {dtype: [e4m3, bf16, f32]}
  - {<<: *fma, name: "cpu-{dtype}", backend: cpu, device: null}
  - {name: "same-{dtype}", op: compare, inputs: ["$gpu-{dtype}", "$cpu-{dtype}"], matrix: *types}

  # Matrix routines at sizes that reach the tensor cores meet their error bounds.
  - {name: "a-{dtype}", op: gen, shape: "{order}x{order}", structure: lower, matrix: &wide {dtype: [bf16, f32, f64]}}
  - {name: "b-{dtype}", op: gen, shape: "{order}x{columns}", seed: 3, matrix: *wide}
  - inputs: ["$a-{dtype}", "$b-{dtype}"]
    matrix: {<<: *wide, op: [trmm, trsm]}
    check: true

  # Speed, beside the card's own copy and GEMM rates. Add `baseline:` with a good node's report to make these gates.
  - {name: bandwidth, op: bench, inputs: [axpby], shape: "{bench_n}x{bench_n}", dtype: f32}
  - {name: throughput, op: bench, inputs: [trmm], shape: "{bench_order}x{bench_order}", dtype: bf16}
