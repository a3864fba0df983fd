# yaml-language-server: $schema=batch.schema.json
# A quick gate for CI, on any backend: tilecli run configs/ci.yaml --keep-going --report junit.xml
defaults: {check: true}
jobs:
  # Ties, subnormals, infinities and NaN, at a size that is no multiple of a vector.
  - name: "a-{dtype}"
    op: gen
    shape: 257x131
    dist: edge
    matrix: {dtype: &narrow [e4m3, e5m2, f16, bf16, f32]}
  - {name: b, op: gen, shape: 257x131, dist: edge, seed: 2}
  - {op: fma, inputs: ["$a-{dtype}", $b, $a-e5m2], allow_overflow: true, matrix: {dtype: *narrow}}
  - {op: axpby, inputs: ["$a-{dtype}", $b], alpha: 1e-3, beta: -.5, saturate: true, matrix: {dtype: *narrow}}

  # A solve undoes its product.
  - {name: lower, op: gen, shape: 257x257, structure: lower}
  - {name: x, op: gen, shape: 257x131, seed: 3}
  - {name: product, op: trmm, inputs: [$lower, $x]}
  - {name: solved, op: trsm, inputs: [$lower, $product]}
  - {name: round trip, op: compare, inputs: [$solved, $x], norm: 1e-6}

  # The rows of a softmax sum to one.
  - {name: softmax, op: eval, expr: "e = exp(x - row_max(x)); e / row_sum(e)", inputs: {x: $x}}
  - {name: sums, op: reduce, inputs: [sum, $softmax], by: row}
  - {name: sums are one, op: compare, inputs: [$sums, 1], atol: 1e-5}
