from pathlib import Path

import numpy as np
import pytest
import safetensors

import tilecli
from tilecli.host import numpy_dtype
from tilecli_kernels import dtypes

CODES = {"e2m1": "F4", "e2m3": "F6_E2M3", "e3m2": "F6_E3M2", "e8m0": "F8_E8M0"}
CODES |= {"e4m3fnuz": "F8_E4M3FNUZ", "e5m2fnuz": "F8_E5M2FNUZ"}
each_type = pytest.mark.parametrize("dtype", dtypes.STORAGE_ONLY, ids=repr)


def any_codes(rng, dtype, shape):
    return rng.integers(0, 1 << dtype.code_bits, shape, "u1").view(numpy_dtype(dtype))


@each_type
def test_the_library_reads_them_packed_from_the_lowest_bits(rng, dtype):
    x = any_codes(rng, dtype, (6, 10))
    tilecli.save("x.safetensors:w", x)
    ((_, stored),) = safetensors.deserialize(Path("x.safetensors").read_bytes())
    assert (stored["dtype"], stored["shape"]) == (CODES[dtype.name], [6, 10])
    bits = np.unpackbits(x.view("u1").reshape(-1, 1), 1, dtype.code_bits, "little")
    assert bytes(stored["data"]) == np.packbits(bits, bitorder="little").tobytes()
    assert tilecli.load("x.safetensors").tobytes() == x.tobytes()
    assert tilecli.load("x.safetensors[::-2, 1:8:3]").tobytes() == x[::-2, 1:8:3].tobytes()


@pytest.mark.parametrize("dtype", [dtypes.E2M1, dtypes.E3M2], ids=repr)
def test_chunks_may_end_inside_a_byte(cli, rng, dtype):
    x = any_codes(rng, dtype, (36, 301))
    tilecli.save("x.safetensors", x)
    cli.run("transpose", "x.safetensors", "--dtype", dtype.name, "--memory", "4K", "-o", "t.safetensors")
    assert tilecli.load("t.safetensors").tobytes() == x.T.tobytes()
    assert (
        "whole bytes" in cli.run("cast", "x.safetensors[0]", "--dtype", dtype.name, "-o", "o.safetensors", code=2).err
    )


@each_type
def test_info_and_compare_take_them(cli, dtype):
    x = np.arange(1 << dtype.code_bits, dtype="u1").view(numpy_dtype(dtype))
    np.save("x.npy", x)
    values, name = x.astype("f8"), f"x.npy@{dtype.name}"
    (found,) = cli.json("info", name)["details"]["arrays"]
    subnormals = 0 if dtype == dtypes.E8M0 else 2 * (2**dtype.fraction_bits - 1)
    want = np.nanmin(values), np.nanmax(values), np.isnan(values).sum(), subnormals
    assert (found["min"], found["max"], found["nan"], found["subnormal"]) == want
    cli.run("compare", name, values)
    ordered = np.unique(values[np.isfinite(values)]).astype(x.dtype)
    assert cli.json("compare", ordered[2:], ordered[:-2], "--ulp", 2)["details"]["max_ulps"] == 2


def test_pytorch_agrees_on_the_order_of_f4():
    torch, library = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    library.save_file(
        {"w": torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)}, "x.safetensors"
    )
    assert tilecli.load("x.safetensors").tolist() == [[0.5, 1, 6, -6]]
