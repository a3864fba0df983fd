# yaml-language-server: $schema=batch.schema.json
# Five Newton-Schulz steps in bf16, which bring a matrix's singular values near 1, as the Muon optimiser does.
# To use your own matrix, with no more rows than columns, put its path in place of $g.
defaults: {dtype: bf16}
jobs:
  - {name: g, op: gen, shape: 1024x4096}
  - name: x5
    op: eval
    # A step is 3.4445 x + (2.0315 a a - 4.775 a) x, where a = x x'. Two of its three products are symmetric, at half
    # the work.
    expr: |
      x = f32(g)
      x = bf16(x / sqrt(sum(x * x)))
      for _ in range(5):
          a = syrk(x)
          b = syrk(a, a, alpha=2.0315, beta=-4.775)
          x = symm(b, x, x, beta=3.4445)
      x
    inputs: {g: $g}
    output: out/orthogonal.npy

  # These coefficients trade accuracy for speed: the singular values land between about 0.7 and 1.2.
  - {name: gram, op: syrk, inputs: [$x5], dtype: f32}
  - {name: identity, op: eval, expr: "where(row == col, 1, 0 * g)", inputs: {g: $gram}}
  - {name: near orthogonal, op: compare, inputs: [$gram, $identity], norm: 0.55}
