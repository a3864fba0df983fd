# yaml-language-server: $schema=batch.schema.json
# Gaussian-process regression with a squared-exponential kernel, from points to predictions and their variances.
# To use your own data, put their paths in place of $points (a row for each), $values (a column) and $queries.
vars: {n: 2000, queries: 500, width: 0.5, noise: 0.01}
jobs:
  # Samples of a smooth function on the unit cube, with noise whose variance is 0.01.
  - {name: points, op: gen, shape: "{n}x3", dist: uniform, seed: 1, dtype: f64}
  - {name: queries, op: gen, shape: "{queries}x3", dist: uniform, seed: 2, dtype: f64}
  - {name: errors, op: gen, shape: "{n}x1", seed: 3, dtype: f64}
  - {name: values, op: eval, expr: "tanh(2 * row_sum(p) - 3) + 0.1 * e", inputs: {p: $points, e: $errors}}

  - &kernel
    name: k
    op: eval
    expr: |
      squared_distances = row_sum(p * p) + transpose(row_sum(q * q)) - 2 * gemm(p, q, trans_b=t)
      exp(-squared_distances / width)
    inputs: {p: $points, q: $points, width: "{width}"}
  - {<<: *kernel, name: cross, inputs: {p: $points, q: $queries, width: "{width}"}}
  - {name: l, op: cholesky, inputs: [$k], uplo: lower, jitter: "{noise}"}
  - {name: weights, op: solve, inputs: [$l, $values], factor: true}
  - {name: mean, op: gemm, inputs: [$cross, $weights], trans_a: t, output: out/gp-mean.npy}
  - name: variance
    op: eval
    expr: "v = solve(l, cross); transpose(1 - col_sum(v * v))"
    inputs: {l: $l, cross: $cross}
    output: out/gp-variance.npy

  # The predictions are nearer to the function than the samples were.
  - {name: truth, op: eval, expr: "tanh(2 * row_sum(q) - 3)", inputs: {q: $queries}}
  - {name: near the truth, op: compare, inputs: [$mean, $truth], norm: 0.12}
