"""Other libraries' arrays as operands and results: PyTorch's and JAX's, on the CPU and a GPU, and any of DLPack."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

import tilecli
from support import assert_same
from tilecli.api import functions
from tilecli.errors import InputError

NAMES = ["float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32", "float64", "complex64"]


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["cpu", "cuda"])
def device(request, torch, needs):
    needs(request.param)
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return request.param


@pytest.fixture
def long_calls(monkeypatch):
    """The calls that have missed the fast path."""
    calls, run = [], functions.run_operation
    monkeypatch.setattr(functions, "run_operation", lambda *given: calls.append(given[0].name) or run(*given))
    return calls


@pytest.mark.parametrize("name", NAMES)
def test_a_result_is_a_tensor_on_the_operands_device(torch, device, name, long_calls, tmp_path):
    kind, bias = getattr(torch, name), torch.nn.Parameter(torch.ones(33, device=device))
    wide = torch.complex128 if kind.is_complex else torch.float64
    for _ in range(5):
        x = torch.randint(-9, 9, (33, 65)).to(kind).to(device).T
        got = tilecli.axpby(x, bias, alpha=2, dtype=kind)
        assert (type(got), got.dtype, got.device, got.requires_grad) == (torch.Tensor, kind, x.device, False)
        assert torch.equal(got.cpu().to(wide), (2 * x.cpu().to(wide) + 1).to(kind).to(wide))
    assert len(long_calls) == 2
    tilecli.save(tmp_path / "x.npy", x)
    assert_same(tilecli.load(tmp_path / "x.npy").astype("c16"), x.cpu().to(torch.complex128).numpy())


def test_views_of_one_layout_are_told_apart(torch, device):
    z = torch.randn(8, 8, dtype=torch.complex64, device=device)
    views = [z, z.conj(), z.imag, z.conj().imag, z[0].expand(5, 8), z[1::2, 1:], z[3, 4], z[:0], z.real[:, 1:] > 0]
    for view in views * 4:
        got = tilecli.mul(view, 2)
        assert got.shape == view.shape and torch.equal(got, (view * 2).to(got.dtype))


def test_a_0d_tensor_is_an_operand_or_an_options_value(torch, device):
    for turn in range(2, 8):
        x = torch.tensor(float(turn), device=device)
        assert tilecli.axpby(x, x, alpha=x).item() == turn * turn + turn
        assert tilecli.add(x, x).item() == 2 * turn


@pytest.mark.parametrize("take", [lambda x: x, lambda x: x[::2, 1:], lambda x: x.conj(), lambda x: x.conj().imag])
def test_in_place_replaces_the_tensors_own_elements(torch, device, take):
    whole = torch.randn(6, 6, dtype=torch.complex64, device=device)
    want = whole.clone()
    for _ in range(5):
        target, version = take(whole), whole._version
        assert tilecli.mul(target, 2, in_place=True) is target
        take(want).mul_(2)
        assert torch.equal(whole, want) and whole._version > version


def test_autograd_sees_a_parameter_change(torch, device):
    weight = torch.nn.Parameter(torch.ones(4, device=device))
    for _ in range(5):
        loss = (weight * weight).sum()
        tilecli.mul(weight, 2, in_place=True)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert weight.tolist() == [32] * 4
    with torch.inference_mode():
        frozen = torch.ones(4, 2, device=device)
    assert tilecli.mul(tilecli.mul(frozen, 2, in_place=True)[:, 0], 2, in_place=True).tolist() == [4] * 4


def test_what_cannot_be_replaced_is_refused(torch, device):
    for _ in range(4):
        tilecli.mul(torch.ones(4, device=device), 2, in_place=True)
    with pytest.raises(InputError, match="autograd"):
        tilecli.mul(torch.ones(4, device=device, requires_grad=True) * 3, 2, in_place=True)
    with pytest.raises(InputError, match="broadcast"):
        tilecli.mul(torch.ones(1, device=device).expand(4), 2, in_place=True)


@pytest.mark.filterwarnings("ignore")
def test_tensors_without_plain_elements_are_refused(torch):
    ones = torch.ones(2, 2)
    for _ in range(4):
        tilecli.mul(ones, 2)
    for odd in (ones.to_sparse(), ones.to_sparse_csr(), ones.to("meta"), ones.to(torch.complex32)):
        with pytest.raises(InputError):
            tilecli.mul(odd, 2)
    with pytest.raises(InputError):
        torch.vmap(lambda row: tilecli.mul(row, 2))(ones)
    with pytest.raises(InputError, match="e2m3"):
        tilecli.cast(ones, dtype="e2m3")


def test_tensors_mix_with_numpy_arrays_and_files(torch, device, tmp_path):
    x, y = torch.arange(6.0, device=device), np.ones(6, "f4")
    np.save(tmp_path / "y.npy", y)
    for other in (y, y, y, y, tmp_path / "y.npy"):
        assert torch.equal(tilecli.add(other, x), x + 1)
    doubled, total = tilecli.evaluate("s = sum(x); 2 * x", x=x, save="s")
    assert torch.equal(doubled, 2 * x) and torch.equal(total, x.sum())
    assert tilecli.axpby(x, y, in_place=True) is y and y.tolist() == [1, 2, 3, 4, 5, 6]
    assert tilecli.compare(x[::2], y[::2] - 1) and tilecli.info(x.bfloat16())["details"]["arrays"][0]["dtype"] == "bf16"


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_work_is_in_order_with_a_side_stream(torch, device):
    import cupy

    x = torch.zeros(1024, 1024, device=device)
    calls = [
        (lambda: tilecli.add(x, 1), lambda: x + 1),
        (lambda: tilecli.evaluate("x - amax(x)", x=x), lambda: x * 0),  # through a temporary
        (lambda: tilecli.gemm(x, x), lambda: x * x * 1024),
    ]
    torch.cuda.synchronize()
    for turn in range(1, 6):  # the later ones take the fast path
        with torch.cuda.stream(torch.cuda.Stream()):
            for ours, theirs in calls:
                x.zero_()
                torch.cuda._sleep(20_000_000)  # work on any other stream would overtake this, and read zeros
                x.fill_(turn)
                assert torch.equal(ours(), theirs())
        assert cupy.cuda.get_current_stream().ptr == 0
    with pytest.raises(InputError, match="different libraries"):
        tilecli.add(x, cupy.ones(1024))
    with pytest.raises(InputError, match="GPU that holds them"):
        tilecli.add(x, 1, backend="cpu")


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_jax_arrays(needs, platform, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax, _ = pytest.importorskip("jax"), needs(platform)
    try:
        place = jax.devices(platform)[0]
    except RuntimeError as error:
        pytest.skip(str(error))
    for name in [name for name in NAMES if name != "float64"] * 2:
        kind = getattr(jax.numpy, name)
        x = jax.device_put(np.arange(-3, 3).reshape(2, 3).astype(kind), place)
        got = tilecli.mul(x, 2, dtype=kind)
        assert isinstance(got, jax.Array) and got.devices() == {place}
        assert_same(np.asarray(got), np.arange(-6, 6, 2).reshape(2, 3).astype(kind))
    with pytest.raises(InputError, match="read-only"):
        tilecli.mul(x, 2, in_place=True)
    with pytest.raises(InputError, match="c128"):  # JAX would round it without a word
        tilecli.mul(x, 2, dtype="c128")


class Plain:
    """An array that offers DLPack and nothing else."""

    def __init__(self, source):
        self.source = source

    def __dlpack__(self, **options):
        return self.source.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.source.__dlpack_device__()


def test_an_array_with_only_dlpack_is_shared_and_let_go():
    values = np.arange(12.0).reshape(3, 4)
    assert_same(tilecli.add(Plain(values[::-1, 1::2]), 1), values[::-1, 1::2] + 1)
    tilecli.mul(Plain(values), 2, in_place=True)
    tilecli.mul(Plain(values[:, ::2]), -1, in_place=True)
    assert values[1].tolist() == [-8, 10, -12, 14]
    assert tilecli.cast(Plain(values), dtype="bf16").dtype == ml_dtypes.bfloat16
    values.flags.writeable = False
    with pytest.raises(InputError, match="read-only"):
        tilecli.mul(Plain(values), 2, in_place=True)
    alive = weakref.ref(values.base)
    del values
    gc.collect()
    assert alive() is None
