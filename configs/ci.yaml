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

  # Other programs' kernels are judged without a tolerance. Here tilecli's own stand in for them: name your kernels'
  # files in place of $product, $solved and $attention, and delete the jobs that make those.
  - {name: lower, op: gen, shape: 257x257, structure: lower}
  - {name: x, op: gen, shape: 257x131, seed: 3}
  - {name: product, op: trmm, inputs: [$lower, $x]}
  - {name: solved, op: trsm, inputs: [$lower, $product]}
  - {name: judge trmm, op: trmm, inputs: [$lower, $x], judge: $product}
  - {name: judge trsm, op: trsm, inputs: [$lower, $product], judge: $solved}

  - {name: q, op: gen, shape: 200x64, dtype: bf16, seed: 4}
  - {name: k, op: gen, shape: 200x64, dtype: bf16, seed: 5}
  - {name: v, op: gen, shape: 200x64, dtype: bf16, seed: 6}
  - name: attention
    op: eval
    expr: &attention softmax(tril(q @ transpose(k) * 0.125, 0, -inf)) @ v
    inputs: &heads {q: $q, k: $k, v: $v}
  - {name: judge attention, op: eval, expr: *attention, inputs: *heads, judge: $attention, intermediates: bf16}
