"""The examples that each command's help ends with. A test runs every one, and each fits in 80 columns."""

# What the example does, and its words after `tilecli`.
EXAMPLES: dict[str, dict[str, str]] = {
    "add": {
        "Add two arrays and a number": "add x.npy y.npy 1.5 -o z.npy",
        "Add a bias to each column, over the file itself": "add x.npy --per-col bias.npy --in-place",
    },
    "sub": {"Take one value from each row": "sub x.npy --per-row bias.npy -o z.npy"},
    "mul": {"Scale an array, and store it as bf16": "mul x.npy 0.125 --dtype bf16 -o z.npy"},
    "div": {"Take reciprocals": "div 1 x.npy -o z.npy"},
    "min": {"Cap an array at 6": "min x.npy 6 -o z.npy"},
    "max": {"Replace negative values with zero": "max x.npy 0 -o z.npy"},
    "axpby": {"Compute 2x + 0.5y, and verify it": "axpby x.npy y.npy --alpha 2 --beta 0.5 --check -o z.npy"},
    "fma": {"Compute x*y - 1.5 with one rounding": "fma x.npy y.npy -1.5 -o z.npy"},
    "cast": {"Convert to fp8, clamping what is too large": "cast x.npy --dtype e4m3 --saturate -o q.npy"},
    "tril": {"Apply a causal mask": "tril x.npy --fill -inf -o masked.npy"},
    "triu": {"Keep what lies above the diagonal": "triu x.npy -k 1 -o z.npy"},
    "transpose": {"Transpose a file of any size in 512 MiB": "transpose x.npy --memory 512M -o z.npy"},
    "reduce": {
        "Show the mean of an array": "reduce mean x.npy",
        "Take each column's standard deviation": "reduce std x.npy --axis 0 -o spread.npy",
        "Find each row's largest magnitude": "reduce absmax x.npy --by row -o scales.npy",
    },
    "eval": {
        "Take the softmax of each row": "eval 'e = exp(x - row_max(x)); e / row_sum(e)' x=x.npy -o z.npy",
        "Run a layer, and show its plan": "eval 'relu(x @ w + b)' x=x.npy w=y.npy b=bias.npy --explain",
    },
    "gen": {
        "Draw normal values in bf16": "gen 512x512 --dtype bf16 --seed 1 -o z.npy",
        "Make a lower triangular matrix": "gen 512x512 --structure lower -o z.npy",
    },
    "trmm": {"Multiply by A's upper triangle": "trmm a.npy b.npy --uplo upper -o z.npy"},
    "trsm": {
        "Solve L X = B": "trsm l.npy b.npy -o z.npy",
        "Solve X L' = B, over B": "trsm l.npy b.npy --side right --trans t --in-place",
    },
    "symm": {"Multiply by the matrix that A's lower triangle stands for": "symm a.npy b.npy --uplo lower -o z.npy"},
    "hemm": {"Compute B A from A's upper triangle": "hemm a.npy b.npy --side right --uplo upper -o z.npy"},
    "gemm": {
        "Multiply, and verify the product": "gemm a.npy b.npy --check -o z.npy",
        "Subtract A B' from C": "gemm a.npy b.npy c.npy --trans-b t --alpha -1 --in-place",
    },
    "syrk": {"Compute the Gram matrix A' A": "syrk a.npy --trans t -o gram.npy"},
    "herk": {"Compute the lower triangle of A A^H": "herk a.npy --uplo lower -o z.npy"},
    "syr2k": {"Add A B' + B A' to C's lower triangle": "syr2k a.npy b.npy c.npy --uplo lower --in-place"},
    "her2k": {"Compute i A B^H - i B A^H": "her2k a.npy b.npy --alpha 1j -o z.npy"},
    "cholesky": {
        "Factor a positive definite matrix": "cholesky spd.npy -o z.npy",
        "Factor A + 0.01 I from A's upper triangle": "cholesky spd.npy --uplo upper --jitter 0.01 -o z.npy",
    },
    "solve": {
        "Solve A X = B": "solve spd.npy b.npy -o z.npy",
        "Solve L L' X = B, from a Cholesky factor": "solve l.npy b.npy --factor -o z.npy",
    },
    "inverse": {
        "Invert a triangle": "inverse l.npy -o z.npy",
        "Invert L L', from a Cholesky factor": "inverse l.npy --factor -o z.npy",
    },
    "quantize": {
        "Store a weight as NVFP4": "quantize w.npy --scheme nvfp4 -o q.safetensors",
        "See what MXFP8 would lose": "quantize w.npy --scheme mxfp8 --scale-rule ceil",
    },
    "dequantize": {"Multiply a weight back": "dequantize small.npz --dtype bf16 -o z.npy"},
    "bench": {"Time an operation in two types": "bench axpby --shape 512x512 --dtype f32,bf16"},
    "run": {
        "List a batch's jobs without running them": "run jobs.yaml --dry-run",
        "Run what is out of date, with two reports": "run jobs.yaml --resume --report ci.xml --report ci.md",
    },
    "info": {"Describe two arrays": "info x.npy y.npy"},
    "compare": {"Allow two units in the last place": "compare got.npy want.npy --ulp 2"},
    "smoke": {"Test two operations on one backend": "smoke add fma --types f32,bf16 --backend cpu"},
    "backends": {"List the devices for a script to read": "backends --json"},
}
