"""Runs the commands of docs/expressions.md as they stand there."""

import re
import shlex

import numpy as np

import tilecli
from support import ROOT, TYPES, assert_same, normal

PAGE = (ROOT / "docs" / "expressions.md").read_text()


def follow(cli, heading, **arrays):
    for name, array in arrays.items():
        tilecli.save(f"{name}.npy", array)
    for line in re.search(rf"# {heading}\n.*?```sh\n(.*?)```", PAGE, re.DOTALL)[1].splitlines():
        cli.run(*shlex.split(line)[1:], "--check")


def test_a_causal_softmax(cli, rng):
    scores = normal(rng, (2, 33, 33), "f32")
    follow(cli, "A causal softmax", scores=scores)
    e = np.tril(np.exp(scores.astype("f8")))
    np.testing.assert_allclose(tilecli.load("weights.npy"), e / e.sum(-1, keepdims=True), rtol=2e-6)


def test_calibration(cli, rng):
    frames, offset, gain = rng.integers(0, 65_536, (3, 20, 30), "u2"), normal(rng, 20, "f32"), normal(rng, 30, "f32")
    follow(cli, "Calibrating a uint16 stack", frames=frames, offset=offset, gain=gain)
    assert_same(tilecli.load("calibrated.npy"), (frames - offset[:, None]) * gain)


def test_quantising_and_back(cli, rng):
    w = normal(rng, (300, 200), "bf16")
    w[128:256, :128] = 0
    follow(cli, "Quantising weights to e4m3 and back", w=w)
    scales, quantised, restored = (tilecli.load(f"{name}.npy") for name in ("scales", "quantised", "restored"))
    assert (scales.shape, scales.dtype, scales[1, 0]) == ((3, 2), np.float32, 1)
    assert (quantised.dtype, abs(quantised[256:, 128:].astype("f4")).max()) == (TYPES["e4m3"], 448)
    np.testing.assert_allclose(restored.astype("f4"), w.astype("f4"), rtol=2**-4 + 2**-8, atol=scales[0].max() * 2**-9)
    assert not restored[128:256, :128].any()


def test_statistics_of_a_stack_and_binning(cli, rng):
    frames = rng.integers(0, 65_536, (5, 48, 64), "u2")
    follow(cli, "Statistics of a stack", frames=frames)
    follow(cli, "Binning pixels")
    np.testing.assert_allclose(tilecli.load("dark.npy"), frames[:3].mean(0), rtol=1e-15)
    np.testing.assert_allclose(tilecli.load("noise.npy"), frames.std(0, ddof=1), rtol=1e-14)
    np.testing.assert_array_equal(tilecli.load("peak.npy"), frames.argmax(0), strict=True)
    np.testing.assert_array_equal(
        tilecli.load("binned.npy"), frames.reshape(5, 24, 2, 32, 2).sum((2, 4), "u4"), strict=True
    )
