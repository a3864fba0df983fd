# yaml-language-server: $schema=batch.schema.json
# Five Newton-Schulz steps in bf16, which bring a matrix's singular values near 1, as the Muon optimiser does.
# To use your own matrix, with no more rows than columns, put its path in place of $g.
defaults: {dtype: bf16}
jobs:
  - {name: g, op: gen, shape: 1024x4096}
  - {name: x0, op: eval, expr: "x = f32(g); x / sqrt(sum(x * x))", inputs: {g: $g}}
  - &step
    name: x1
    op: eval
    # 3.4445 x + (2.0315 a a - 4.775 a) x, where a = x x'. Two of the three products are symmetric, at half the work.
    expr: |
      a = syrk(x)
      b = syrk(a, a, alpha=2.0315, beta=-4.775)
      symm(b, x, x, beta=3.4445)
    inputs: {x: $x0}
  - {<<: *step, name: x2, inputs: {x: $x1}}
  - {<<: *step, name: x3, inputs: {x: $x2}}
  - {<<: *step, name: x4, inputs: {x: $x3}}
  - {<<: *step, name: x5, inputs: {x: $x4}, output: out/orthogonal.npy}

  # These coefficients trade accuracy for speed: the singular values land between about 0.7 and 1.2.
  - {name: gram, op: syrk, inputs: [$x5], dtype: f32}
  - {name: identity, op: eval, expr: "where(row == col, 1, 0 * g)", inputs: {g: $gram}}
  - {name: near orthogonal, op: compare, inputs: [$gram, $identity], norm: 0.55}
