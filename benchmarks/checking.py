"""gen, info, compare and --check beside the NumPy scripts that they replace, and the judge's verdicts and speed."""

import itertools
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from measure import has_backend, heading, installed, process, python, report, run_sections

SHAPE = (8192, 8192)
WORD = "x".join(map(str, SHAPE))
NUMPY_TYPES = {"f32": "np.float32", "bf16": "ml_dtypes.bfloat16", "f64": "np.float64"}


def tilecli(*words):
    return ["tilecli", *words, "-q"]


def script(name, text):
    imports = "import numpy as np" + ", ml_dtypes" * (name == "bf16")
    return python(f"{imports}; T = {NUMPY_TYPES[name]}; load = lambda path: np.load(path).view(T); {text}")


@contextmanager
def inputs(name, shape=WORD):
    """A folder with x, an equal copy, y, and `near`, which is within a few ULPs of x."""
    with tempfile.TemporaryDirectory() as folder:
        for words in (
            ["gen", shape, "--dtype", name, "-o", "x.npy"],
            ["gen", shape, "--dtype", name, "-o", "copy.npy"],
            ["gen", shape, "--dtype", name, "--seed", "1", "-o", "y.npy"],
            ["eval", f"{name}(x * 1.7) / 1.7", "x=x.npy", "-o", "near.npy"],
        ):
            subprocess.run(tilecli(*words), cwd=folder, check=True)
        yield Path(folder)


def race(case, folder, words, peer):
    (ours, peak), (theirs, their_peak) = process(tilecli(*words), folder, 3), process(peer, folder, 3)
    report(case, ours, "NumPy", theirs, note=f"{peak:.0f} MiB against {their_peak:.0f}")


def gen():
    heading(f"gen {WORD}")
    with tempfile.TemporaryDirectory() as folder:
        for name in NUMPY_TYPES:
            drawn = f"np.random.default_rng(0).standard_normal({SHAPE}, {'T' if name == 'f64' else 'np.float32'})"
            peer = script(name, f"np.save('out.npy', {drawn}.astype(T, copy=False))")
            race(name, folder, ["gen", WORD, "--dtype", name, "-o", "out.npy"], peer)


def inspection():
    heading(f"info and compare, {WORD}")
    census = (
        "x = load('x.npy'); f = x[np.isfinite(x)]; f.min(), f.max(); "
        "[np.count_nonzero(m) for m in (np.isnan(x), np.isinf(x), x == 0, abs(x) < 1e-38)]"
    )
    for name in NUMPY_TYPES:
        with inputs(name) as folder:
            race(f"info {name}", folder, ["info", "x.npy"], script(name, census))
            equal = "assert np.array_equal(load('x.npy'), load('copy.npy'), equal_nan=True)"
            race(f"compare {name}, equal", folder, ["compare", "x.npy", "copy.npy"], script(name, equal))
            close = "assert np.allclose(load('near.npy'), load('x.npy'), rtol=0.02, atol=0, equal_nan=True)"
            words = ["compare", "near.npy", "x.npy", "--rtol", "0.02"]
            race(f"compare {name} --rtol", folder, words, script(name, close))


def check():
    """The peer computes the same result in the same types, and holds it to an f64 one by a tolerance."""
    heading("Operations with --check")
    judged = (
        "x, y = load('x.npy'), load('y.npy'); f = lambda x, y: {}; z = f(x, y); np.save('out.npy', z); "
        "assert np.allclose(z.astype('f8'), f(x.astype('f8'), y.astype('f8')), rtol=0.1, atol=0.1)"
    )
    softmax = "(e := np.exp(x - x.max(1, keepdims=True))) / e.sum(1, keepdims=True)"
    for name, shape, words, formula in (
        ("f32", WORD, ["axpby", "x.npy", "y.npy", "--alpha", "2", "--beta", "0.5"], "2 * x + 0.5 * y"),
        ("bf16", WORD, ["mul", "x.npy", "y.npy"], "x * y"),
        ("f32", WORD, ["eval", "e = exp(x - row_max(x)); e / row_sum(e)", "x=x.npy"], softmax),
        ("f32", "4096x4096", ["trmm", "x.npy", "y.npy", "--uplo", "lower"], "np.tril(x) @ y"),
    ):
        with inputs(name, shape) as folder:
            case = f"{'softmax' if words[0] == 'eval' else words[0]} {name} {shape}"
            race(case, folder, [*words, "--check", "-o", "out.npy"], script(name, judged.format(formula)))


def verdicts(seeds=10):
    """Each imitated kernel is judged on each kind of data, and those judged wrongly are listed."""
    from suspects import RIGHT, WRONG
    from suspects.suspect import DATA

    print(f"\n## Imitated kernels, on {len(DATA)} kinds of data and {seeds} seeds\n")
    for label, group, should_pass in (("right", RIGHT, True), ("wrong", WRONG, False)):
        trials = list(itertools.product(group, DATA, range(seeds)))
        mistakes = [(k.name, data, seed) for k, data, seed in trials if k.verdict(data, seed)[0] != should_pass]
        print(
            f"{len(group)} {label} kernels: {len(mistakes)} of {len(trials):,} verdicts mistaken",
            *mistakes,
            sep="\n",
            flush=True,
        )


def real():
    """PyTorch's kernels, and so cuBLAS's where there is a GPU."""
    if installed("torch"):
        import real_kernels

        real_kernels.main()


def speed(order=12000):
    """The peer is the plain job, so the target of a third means at most three times as long."""
    if not has_backend("cuda"):
        return
    heading(f"--check and --judge on the GPU, order {order}, from file to file")
    with tempfile.TemporaryDirectory() as folder:
        for seed, (name, *structure) in enumerate((("a.npy", "--structure", "lower"), ("b.npy",))):
            words = tilecli("gen", f"{order}x{order}", "--seed", str(seed), *structure, "-o", name, "--backend", "cuda")
            subprocess.run(words, cwd=folder, check=True)
        for operation in ("trmm", "trsm"):
            job = tilecli(operation, "a.npy", "b.npy", "--backend", "cuda")
            plain = process([*job, "-o", "out.npy"], folder, 1)[0]
            for label, words in (("--check", ["--check", "-o", "out.npy"]), ("--judge", ["--judge", "out.npy"])):
                seconds, peak = process([*job, *words], folder, 1)
                report(f"{operation} f32 {label}", seconds, "the plain job", plain, 1 / 3, f"{peak:.0f} MiB")


if __name__ == "__main__":
    run_sections(__doc__, gen=gen, inspection=inspection, check=check, verdicts=verdicts, real=real, speed=speed)
