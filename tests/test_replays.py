"""A repeated call replays a tape, and gives what it would have given the long way."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import partial

import numpy as np
import pytest

import tilecli
from support import TYPES, assert_same, normal
from tilecli.api import functions
from tilecli.compiler.program import programs
from tilecli.errors import DeviceError, InputError

# The first call plans, the second is taped, and the third is replayed.
TIMES = 3


class Caller:
    """Calls with the arrays that a backend computes on in place: CuPy's for CUDA, and NumPy's otherwise."""

    def __init__(self, backend):
        self.backend, self.library = backend, np
        if backend == "cuda":
            import cupy

            self.library = cupy

    def put(self, array):
        return self.library.array(array)

    def __call__(self, function, *operands, **options):
        result = function(*operands, backend=self.backend, **options)
        return result if self.library is np else result.view(f"u{min(result.itemsize, 8)}").get().view(result.dtype)


@pytest.fixture
def call(backend):
    return Caller(backend)


CALLS = {
    "map": (tilecli.axpby, (), {"alpha": 2.5, "beta": -3}),
    "narrow": (tilecli.mul, (), {"dtype": "e4m3", "saturate": True}),
    "stages": (tilecli.evaluate, ("x / col_sum(y * y) - sum(x)",), {}),
    "rows": (tilecli.evaluate, ("e = exp(x - row_max(y)); e / row_sum(e)",), {}),
    "blocks": (tilecli.evaluate, ("tril(x, 1) - block_max(y, 8, 8)",), {}),
    "matrix": (tilecli.trmm, (), {"uplo": "lower"}),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_replay_gives_the_bytes_of_a_first_call(call, rng, monkeypatch, name):
    function, leading, options = CALLS[name]

    def result(x, y):
        arrays = {"x": call.put(x), "y": call.put(y)}
        return call(function, *leading, **arrays) if leading else call(function, *arrays.values(), **options)

    pairs, wanted = normal(rng, (TIMES + 1, 2, 35, 35), "f32"), []
    for pair in pairs:
        wanted.append(result(*pair))
        programs.clear()
    got = [result(*pair) for pair in pairs[:-1]]
    if call.backend == "cpu" or (call.backend == "cuda" and name != "matrix"):
        monkeypatch.setattr(functions, "run_operation", None)
    for each, want in zip([*got, result(*pairs[-1])], wanted, strict=True):
        assert_same(each, want)


def test_each_layout_has_its_own_tape(call, rng):
    host = normal(rng, 1200, "f32")
    base = call.put(host)
    layouts = [
        lambda a: a[:400].reshape(20, 20),
        lambda a: a[404:804].reshape(20, 20),
        lambda a: a[1:401].reshape(20, 20),
        lambda a: a[:400].reshape(20, 20).T,
        lambda a: a[:800:2].reshape(20, 20),
        lambda a: a[800:400:-1].reshape(20, 20),
        lambda a: a[:400].reshape(40, 10),
        lambda a: a[:0].reshape(0, 20),
        lambda a: a[:400].view("i4").reshape(20, 20),
    ]
    for layout in layouts:
        for _ in range(TIMES):
            want = layout(host) * (2 if layout(host).dtype.kind == "f" else 2.0)
            assert_same(call(tilecli.mul, layout(base), 2), want)


def test_an_array_given_twice_is_not_taken_for_two(call, rng):
    hosts = normal(rng, (2, 50), "f32")
    arrays = [call.put(each) for each in hosts]
    for i, j, k in [(0, 0, 0), (0, 1, 0), (0, 0, 1), (1, 0, 0), (1, 0, 1), (1, 1, 1)]:
        for _ in range(TIMES):
            got = call(tilecli.evaluate, "a - b * c", c=arrays[k], a=arrays[i], b=arrays[j])
            assert_same(got, hosts[i] - hosts[j] * hosts[k])


def test_each_scalar_counts(call, rng):
    host = normal(rng, (6, 6), "f32")
    x = call.put(host)
    for s in (2.5, 3.5, 2, 3, 3.0, 0.0, -0.0, 0, 1, True, -1, np.inf, np.nan, np.float32(0.1), 0.1, "7", Decimal(8)):
        factor = np.float32(s)
        for _ in range(TIMES):
            assert_same(call(tilecli.mul, x, s), host * factor)
            assert_same(call(tilecli.axpby, x, x, beta=4.5, alpha=s), factor * host + np.float32(4.5) * host)
            assert_same(call(tilecli.evaluate, "-s * x / t", s=s, x=x, t=2.5), -factor * host / np.float32(2.5))
    for k, fill in [(2, 2), (2, 3), (3, 3), (3, 2), (3, "3"), (2, "3"), (-2, 2.5)]:
        for _ in range(TIMES):
            want = np.where(np.tri(6, k=k), host, np.float32(fill))
            assert_same(call(tilecli.tril, x, k=k, fill=fill), want)
            assert_same(call(tilecli.evaluate, "tril(x, k, f)", x=x, k=k, f=fill), want)
    for beyond in (1e60, 1e-60, 10**400, 10**5000):
        with pytest.raises(InputError, match="would become"):
            call(tilecli.mul, x, beyond)


def test_a_new_scalar_needs_no_new_request(monkeypatch):
    x, y, want = np.ones(9, "f4"), np.zeros(9, "f4"), 0
    for turn in range(2, 9):
        assert_same(tilecli.axpby(x, x, beta=-turn, alpha=np.float64(turn / 4 + 0.125)), x * (0.125 - 0.75 * turn))
        assert_same(tilecli.evaluate("sum(x * -s) + t", t=1, x=x, s=turn), np.array(1 - 9 * turn, "f4"))
        assert tilecli.axpby(x, y, alpha=turn, in_place=True) is y
        assert_same(y, x * (want := want + turn))
        if turn == 3:
            monkeypatch.setattr(functions, "run_operation", None)


def test_a_product_notices_an_array_that_blas_cannot_read(rng):
    x = normal(rng, (40, 40), "f64")
    shifted = np.frombuffer(b"\0" + x.tobytes(), "f8", offset=1).reshape(40, 40)
    for function in (tilecli.gemm, partial(tilecli.symm, uplo="lower")):
        results = [function(each, x) for each in [x] * TIMES + [shifted] * TIMES]
        assert len({each.tobytes() for each in results}) == 1


def test_an_array_of_no_axes_is_read_each_time(call):
    x, s = call.put(np.ones(4, "f4")), call.put(np.array(0, "f4"))
    for value in range(2, 3 + TIMES):
        s[...] = value
        assert_same(call(tilecli.mul, x, s), np.full(4, value, "f4"))
        assert_same(call(tilecli.axpby, x, alpha=s), np.full(4, value, "f4"))
        assert_same(call(tilecli.axpby, s, x, alpha=s), np.full(4, value * value + 1, "f4"))


def test_data_that_a_check_refuses_is_refused_after_good_data(call):
    good, bad = call.put(np.int64([1, 2, 3])), call.put(np.int64([1, 2**60 + 1, 3]))
    lower, b = np.float32([[2, 0], [2, 4]]), call.put(np.float32([[2], [6]]))
    for _ in range(2):
        for _ in range(TIMES):
            assert_same(call(tilecli.cast, good, dtype="f64"), np.float64([1, 2, 3]))
            assert_same(call(tilecli.trsm, call.put(lower), b), np.float32([[1], [1]]))
        with pytest.raises(InputError, match="64-bit"):
            call(tilecli.cast, bad, dtype="f64")
        assert_same(call(tilecli.trsm, call.put(lower.T.copy()), b), np.float32([[-0.5], [1.5]]))
        for a, message in [(lower + 1, "not triangular"), (np.tril(lower, -1), "singular")]:
            with pytest.raises(InputError, match=message):
                call(tilecli.trsm, call.put(a), b)


def test_in_place_is_applied_once_for_each_call(call, rng):
    want = np.arange(64, dtype="f4").reshape(8, 8)
    x, y = call.put(want), call.put(np.ones((8, 8), "f4"))
    for step in range(2, 3 + TIMES):
        want = want + step
        assert_same(call(tilecli.axpby, y, x, alpha=step, in_place=True), want)
    for _ in range(TIMES):
        call(tilecli.add, y, call.put(want).T, in_place=True)
    assert_same(call(tilecli.add, x, x.T, in_place=True), want + want.T)


def test_in_place_notices_a_new_overlap_and_a_read_only_array():
    base, other = np.arange(200, dtype="f4"), np.ones(100, "f4")
    for _ in range(TIMES):
        assert tilecli.add(other, base[:100], in_place=True) is other
    want = base[40:140] + base[:100]
    assert_same(tilecli.add(base[40:140], base[:100], in_place=True), want)
    other.flags.writeable = False
    with pytest.raises(InputError, match="read-only"):
        tilecli.add(other, base[:100], in_place=True)


def test_numpys_ways_to_store_an_array_are_told_apart(rng):
    x = normal(rng, 40, "f32")
    records = np.zeros(40, "u1,f4")
    records["f1"] = x
    shifted = np.frombuffer(b"\0" + x.tobytes(), "f4", offset=1)
    narrow = [x.astype(TYPES[name]) for name in ("e4m3", "e5m2", "bf16", "f16")]
    for stored in (x, x.astype(">f4"), shifted, records["f1"], np.broadcast_to(x[:1], 40), *narrow):
        for _ in range(TIMES):
            assert_same(tilecli.cast(stored, dtype="f64"), stored.astype("f8"))
    with pytest.raises(InputError, match="not supported"):
        tilecli.cast(narrow[0].view("V1"), dtype="f64")
    with pytest.raises(InputError, match="mask"):
        tilecli.cast(np.ma.array(x, mask=True), dtype="f64")


def test_files_and_lists_are_read_each_time(tmp_path):
    x = np.ones(2, "f4")
    for value in range(TIMES + 1):
        np.save(tmp_path / "y.npy", value * x)
        np.savez_compressed(tmp_path / "y.npz", value * x)
        for y in (str(tmp_path / "y.npy"), str(tmp_path / "y.npz"), [value, value]):
            assert_same(tilecli.add(x, y, dtype="f32"), x + value)
        assert tilecli.add(x, value * x, output=str(tmp_path / "z.npy")) is None
        assert_same(np.load(tmp_path / "z.npy"), x + value)


@pytest.mark.parametrize(("name", "error"), [("TILECLI_BACKEND", InputError), ("TILECLI_DEVICE", DeviceError)])
def test_the_environment_is_read_each_time(monkeypatch, name, error):
    monkeypatch.setenv("TILECLI_BACKEND", "cpu")
    x = np.ones(3)
    for _ in range(TIMES):
        tilecli.add(x, x)
    monkeypatch.setenv(name, "absent")
    with pytest.raises(error, match="absent"):
        tilecli.add(x, x)


def test_each_call_is_explained(capsys):
    for _ in range(TIMES + 1):
        tilecli.evaluate("x + 1", x=np.ones(3), explain=True)
        assert "fadd" in capsys.readouterr().out


def test_threads_share_tapes_but_no_buffers(call):
    def work(number):
        for turn in range(20):
            value = 100 * number + turn
            got = call(
                tilecli.evaluate, "s * x - col_sum(x)", x=call.put(np.full((3, 50), value, "f4")), s=turn % 2 + 5
            )
            assert_same(got, np.full((3, 50), (turn % 2 + 2) * value, "f4"))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_new_thread_may_begin_with_a_replay(call):
    x = call.put(np.ones((40, 40), "f4"))
    for _ in range(TIMES):
        tilecli.add(x, x, backend=call.backend)
    with ThreadPoolExecutor(1) as pool:
        assert (pool.submit(tilecli.add, x, x, backend=call.backend).result() == 2).all()


def test_a_tape_keeps_no_array_alive(call):
    held = []
    for _ in range(TIMES):
        x = call.put(np.ones((40, 40), "f4"))
        result = tilecli.evaluate("x - col_sum(x)", x=x, backend=call.backend)
        held += [weakref.ref(x), weakref.ref(result)]
    del x, result
    gc.collect()
    assert not any(reference() is not None for reference in held)
