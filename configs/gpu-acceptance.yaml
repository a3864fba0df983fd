# yaml-language-server: $schema=batch.schema.json
# Accepts a GPU: tilecli run configs/gpu-acceptance.yaml --keep-going --report node.xml
# --device N picks the card, and --backend opencl tries its OpenCL driver.
defaults: {backend: cuda}
jobs:
  - {op: smoke}

  # Elementwise results are the same on the GPU as on the CPU, over an array far larger than any cache.
  - {name: x, op: gen, shape: 8191x8191, dist: edge, seed: 1}
  - {name: y, op: gen, shape: 8191x8191, dist: edge, seed: 2}
  - &fma {name: "gpu-{dtype}", op: fma, inputs: [$x, $y, $x], matrix: &types {dtype: [e4m3, bf16, f32]}}
  - {<<: *fma, name: "cpu-{dtype}", backend: cpu, device: null}
  - {name: "same-{dtype}", op: compare, inputs: ["$gpu-{dtype}", "$cpu-{dtype}"], matrix: *types}

  # Matrix routines at sizes that reach the tensor cores meet their error bounds.
  - {name: "a-{dtype}", op: gen, shape: 4099x4099, structure: lower, matrix: &wide {dtype: [bf16, f32, f64]}}
  - {name: "b-{dtype}", op: gen, shape: 4099x1024, seed: 3, matrix: *wide}
  - inputs: ["$a-{dtype}", "$b-{dtype}"]
    matrix: {<<: *wide, op: [trmm, trsm]}
    check: true

  # Speed, beside the card's own copy and GEMM rates. Add `baseline:` with a good node's report to make these gates.
  - {name: bandwidth, op: bench, inputs: [axpby], shape: 8192x8192, dtype: f32}
  - {name: throughput, op: bench, inputs: [trmm], shape: 4096x4096, dtype: bf16}
