"""The five schemes on lone arrays, against their definitions in NumPy and ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

import tilecli
from checkpoint_support import read
from support import TYPES, assert_same
from tilecli.errors import InputError
from tilecli.jobs import quantizing
from tilecli.operations.schemes import SCHEMES
from tilecli_kernels.geometry import Geometry
from tilecli_kernels.gpu.dialects import CUDA, with_ptx
from tilecli_kernels.gpu.frame import Target
from tilecli_kernels.gpu.launches import plan_launch

E4M3, E2M1, BF16 = TYPES["e4m3"], ml_dtypes.float4_e2m1fn, TYPES["bf16"]
each_scheme = pytest.mark.parametrize("scheme", SCHEMES)


def rounded(x, kind):
    top = float(ml_dtypes.finfo(kind).max)
    return np.clip(x, -top, top).astype(kind)


@np.errstate(all="ignore")
def defined(scheme, w, block=(128, 128), ceil=False):
    """Returns the members of a matrix, and the values that they stand for."""
    w, element = w.astype("f4"), E2M1 if "fp4" in scheme else E4M3
    rows, columns = {"fp8-block": block, "fp8-row": (1, w.shape[1]), "nvfp4": (1, 16)}.get(scheme, (1, 32))
    padded = np.pad(abs(w), [(0, -len(w) % rows), (0, -w.shape[1] % columns)])
    amax, top = padded.reshape(len(padded) // rows, rows, -1, columns).max((1, 3)), 6 if element == E2M1 else 448
    if scheme == "nvfp4":
        g = np.float32([2688]) / amax.max()
        members = {"weight_scale": rounded(amax / 6 * g, E4M3), "weight_global_scale": g}
        scale = members["weight_scale"].astype("f4") / g
    elif scheme.startswith("mx"):
        exact = (
            np.ceil(np.log2(amax.astype("f8") / top))
            if ceil
            else np.floor(np.log2(amax, dtype="f8")) - np.log2(top) // 1
        )
        exponent = np.maximum(exact, -127)
        members, scale = {"weight_scale": (exponent + 127).astype("u1")}, (2**exponent).astype("f4")
    else:
        scale = np.where(amax == 0, 1, amax / 448)
        members = {"weight_scale_inv" if scheme == "fp8-block" else "weight_scale": scale}
    scale = scale.repeat(rows, 0).repeat(columns, 1)[: len(w), : w.shape[1]]
    q = rounded(np.where(scale == 0, 0, w / scale), element)
    codes = q.view("u1")
    members |= {"weight_packed": codes[:, ::2] | codes[:, 1::2] << 4} if element == E2M1 else {"weight": q}
    return members, q.astype("f4") * scale


def graded(rng, shape, spread=3):
    w = rng.standard_normal(shape) * rng.lognormal(0, spread, (shape[0], 1))
    w[1], w[2, ::3] = 0, -0.0
    return w.astype(BF16)


def assert_members(got, want):
    assert got.keys() == want.keys()
    for name in want:
        assert_same(got[name], want[name])


@each_scheme
def test_a_file_is_quantised_to_the_bit_and_its_error_reported(cli, rng, backend, scheme):
    w = graded(rng, (260, 288))
    tilecli.save("w.npy", w)
    members, values = defined(scheme, w)
    details = cli.json("quantize", "w.npy", "--scheme", scheme, "-o", "q.safetensors", "--check", "--backend", backend)[
        "details"
    ]
    assert_members(read("q.safetensors"), members)
    error = np.linalg.norm(values.astype("f8") - w.astype("f8")) / np.linalg.norm(w.astype("f8"))
    assert details["members"][0]["relative_error"] == pytest.approx(error, rel=1e-4)
    assert (details["bytes_before"], details["bytes_after"]) == (w.nbytes, sum(x.nbytes for x in members.values()))
    cli.run("dequantize", "q.safetensors", "--dtype", "bf16", "-o", "back.npy", "--check", "--backend", backend)
    assert_same(tilecli.load("back.npy"), values.astype(BF16))


@each_scheme
def test_every_bf16_magnitude_gives_the_same_bytes_on_each_backend(rng, backend, scheme):
    finite = np.arange(0x7F80, dtype="u2")
    w = np.concatenate([finite, finite[::-1] | 0x8000, rng.permutation(finite)]).view(BF16).reshape(-1, 128)
    members, values = defined(scheme, w)
    got = tilecli.quantize(w, scheme=scheme, backend=backend)
    assert_members(got, members)
    assert_same(tilecli.dequantize(got, backend=backend), values)


@pytest.mark.parametrize("scheme", ["fp8-row", "nvfp4"])
def test_quotients_beside_a_tie_are_rounded_as_true_division_rounds_them(rng, backend, scheme):
    top, kind = (448, E4M3) if scheme == "fp8-row" else (6, E2M1)
    grid = np.unique(abs(np.arange(127, dtype="u1").view(kind).astype("f4")))
    w = rng.choice((grid[1:] + grid[:-1]) / 2, (2048, 16))
    w[:, 0] = top
    w *= rng.integers(1, 16, (2048, 1)) * np.float32(0.0371)
    w = (w.astype("f4").view("i4") + rng.integers(-1, 2, w.shape, "i4")).view("f4")
    assert_members(tilecli.quantize(w, scheme=scheme, backend=backend), defined(scheme, w)[0])


@pytest.mark.parametrize("scheme", ["mxfp8", "mxfp4"])
def test_the_ceil_rule_never_clips(rng, scheme):
    w = graded(rng, (64, 64))
    w[3, :32], w[4, :32] = 448, 6
    assert_members(tilecli.quantize(w, scheme=scheme, scale_rule="ceil", check=True), defined(scheme, w, ceil=True)[0])


@each_scheme
def test_layout_type_and_memory_change_no_byte(cli, rng, scheme):
    w = graded(rng, (130, 256)).astype("f4")
    members, values = defined(scheme, w)
    for given in (np.asfortranarray(w), w.astype(">f4"), w.astype("f8"), np.pad(w, [(0, 0), (1, 0)])[:, 1:]):
        assert_members(tilecli.quantize(given, scheme=scheme), members)
        np.save("w.npy", given)
        cli.run("quantize", "w.npy", "--scheme", scheme, "-o", "q.safetensors", "--memory", "64K", "--check")
        assert_members(read("q.safetensors"), members)
    cli.run("dequantize", "q.safetensors", "-o", "back.npy", "--memory", "16K", "--check")
    assert_same(np.load("back.npy"), values)


@each_scheme
def test_a_stack_of_matrices_is_quantised_as_their_rows_are(rng, scheme):
    w = graded(rng, (256, 64))
    got, (members, values) = tilecli.quantize(w.reshape(2, 128, 64), scheme=scheme), defined(scheme, w)
    assert_members({name: x.reshape(members[name].shape) for name, x in got.items()}, members)
    assert_same(tilecli.dequantize(got), values.reshape(2, 128, 64))


def test_a_vector_is_one_row(rng):
    w = graded(rng, (4, 64))[3:]
    got = tilecli.quantize(w[0], scheme="mxfp4", check=True)
    assert_members(got, {name: x[0] for name, x in defined("mxfp4", w)[0].items()})
    assert tilecli.dequantize(got, check=True).shape == (64,)


@pytest.mark.parametrize("block", [(64, 64), (100, 100), (1, 128), (3, 5), (7, 1)])
def test_other_blocks_come_back_without_being_named(cli, rng, block):
    w = graded(rng, (200, 200))
    tilecli.save("w.npy", w)
    cli.run("quantize", "w.npy", "--scheme", "fp8-block", "--block", "{}x{}".format(*block), "-o", "q.safetensors")
    cli.run("dequantize", "q.safetensors", "-o", "back.npy")
    members, values = defined("fp8-block", w, block)
    assert_members(read("q.safetensors"), members)
    assert_same(np.load("back.npy"), values)
    assert_same(tilecli.dequantize(tilecli.quantize(w, scheme="fp8-block", block=block)), values)


@each_scheme
@pytest.mark.parametrize("bad", [np.nan, -np.inf, 1e39])
def test_a_value_that_is_not_finite_is_refused(cli, rng, backend, scheme, bad):
    w = graded(rng, (260, 288)).astype("f8" if bad == 1e39 else BF16)
    w[-1, -1] = bad
    tilecli.save("w.npy", w)
    assert "NaN" in cli.run("quantize", "w.npy", "--scheme", scheme, "-o", "q.npz", "--backend", backend, code=2).err
    with pytest.raises(InputError, match="NaN"):
        tilecli.quantize(w, scheme=scheme, backend=backend)


@each_scheme
@pytest.mark.parametrize("size", [0, 1e-30, 1e37])
def test_the_reported_error_does_not_depend_on_the_size_of_the_values(cli, rng, scheme, size):
    np.save("w.npy", (rng.standard_normal((8, 64)) * size).astype("f4"))
    error = cli.json("quantize", "w.npy", "--scheme", scheme, "--check")["details"]["relative_error"]
    assert (0.01 < error < 0.2) if size else error == 0


def test_a_repeated_call_sees_new_values(rng, backend):
    for turn in range(4):
        w = graded(rng, (260, 288)) * BF16.type(turn + 1)
        assert_members(tilecli.quantize(w, scheme="nvfp4", backend=backend), defined("nvfp4", w)[0])


def test_check_finds_a_wrong_byte(cli, rng, monkeypatch):
    tilecli.save("w.npy", graded(rng, (8, 32)))
    monkeypatch.setattr(quantizing, "global_scale", lambda amax: 1.0)
    assert "should be" in cli.run("quantize", "w.npy", "--scheme", "nvfp4", "--check", "-o", "q.npz", code=1).err


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("quantize odd.npy --scheme mxfp4 -o q.npz", "do not divide"),
        ("quantize whole.npy --scheme fp8-row -o q.npz", "not int64"),
        ("quantize w.npy --scheme mxfp8 -o q.npy", "several members"),
        ("quantize w.npy --scheme mxfp8 -o q.npz:a", "several members"),
        ("quantize w.npy --scheme mxfp8 --block 8x8 -o q.npz", "are fixed"),
        ("quantize w.npy --scheme nvfp4 --scale-rule ceil -o q.npz", "mxfp8 and mxfp4"),
        ("quantize w.npy --scheme fp8-block --block 100x100 -o q.npz", "cannot record"),
        ("quantize 1 --scheme nvfp4", "not a number"),
        ("dequantize w.npy -o back.npy", "no quantised weight"),
        ("dequantize large.npz --dtype f16 -o back.npy", "overflow f16"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(cli, tmp_path, words, said):
    for name, x in {"w": np.ones((200, 224)), "odd": np.ones((2, 48)), "whole": np.ones((2, 32), "i8")}.items():
        np.save(name, x)
    np.savez("large", weight_packed=np.full((1, 16), 0x77, "u1"), weight_scale=np.full((1, 1), 150, "u1"))
    assert said in cli.run(*words.split(), code=2).err
    assert len(list(tmp_path.iterdir())) == 4


@each_scheme
def test_the_kernels_compile_for_cuda(nvrtc, needs, monkeypatch, cli, rng, scheme):
    device, sources = needs("cpu"), set()
    run = device.run

    def note(kernel, views, scalars=()):
        geometry = Geometry(views[0].shape, tuple(view.strides for view in views))
        sources.add(plan_launch(kernel, geometry, (0,) * len(views), Target(with_ptx(CUDA, 90))).source.text)
        run(kernel, views, scalars)

    monkeypatch.setattr(device, "run", note)
    tilecli.save("w.npy", graded(rng, (136, 160)))
    cli.run("quantize", "w.npy", "--scheme", scheme, "-o", "q.safetensors", "--backend", "cpu")
    cli.run("dequantize", "q.safetensors", "--dtype", "bf16", "-o", "back.npy", "--backend", "cpu")
    assert len(sources) > 1 and all(nvrtc(source, "90") for source in sources)


@pytest.mark.parametrize(("option", "value"), [("--saturate", 65504), ("--allow-overflow", np.inf)])
def test_an_overflow_is_given_on_request(cli, backend, option, value):
    np.savez("large", weight_packed=np.full((1, 16), 0xF7, "u1"), weight_scale=np.full((1, 1), 150, "u1"))
    cli.run("dequantize", "large.npz", "--dtype", "f16", option, "--check", "-o", "back.npy", "--backend", backend)
    assert np.load("back.npy").tolist() == [[value, -value] * 16]
