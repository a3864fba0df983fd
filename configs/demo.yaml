# yaml-language-server: $schema=batch.schema.json
# Makes two arrays in out/, and computes 2x + 0.5y from them in three types, each checked against the reference.
jobs:
  - {name: x, op: gen, shape: 1024x1024, seed: 1, output: out/x.npy}
  - {name: y, op: gen, shape: 1024x1024, seed: 2, output: out/y.npy}
  - op: axpby
    inputs: [out/x.npy, out/y.npy]
    alpha: 2
    beta: 0.5
    matrix: {dtype: [f32, bf16, e4m3]}
    check: true
    output: "out/z-{dtype}.npy"
