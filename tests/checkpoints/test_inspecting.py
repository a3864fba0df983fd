import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from checkpoint_support import NORM, K, Q, write_shard


def test_compare_gives_a_row_for_each_member_worst_first(cli, model):
    changed = model | {Q: model[Q] * np.float32(1.001), K: model[K] * 2, NORM: model[NORM][:5], "new": model[Q]}
    del changed["mask"]
    write_shard("got.safetensors", changed)
    rows = cli.json("compare", "got.safetensors", "model", "--norm", 0.01, code=1)["details"]["members"]
    worst = [("mask", "missing"), ("new", "extra"), (NORM, "shape"), (K, "failed"), (Q, "ok")]
    assert [(row["name"], row["status"]) for row in rows[:5]] == worst and len(rows) == 8
    assert "missing" in cli.run("compare", "got.safetensors", "model", code=1).out
    cli.run("compare", "got.safetensors", "model", "--norm", 0.01, "--include", "*q_proj*", "--include", "steps")
    cli.run("compare", "model", 0, "--atol", 9, "--exclude", "steps")
    cli.run("compare", "model", model[Q], code=2)


@pytest.mark.parametrize("rule", [(), ("--rtol", 1e-3), ("--ulp", 3), ("--norm", 1e-4), ("--preset", "blas3")])
@pytest.mark.parametrize("kind", ["f2", "f4", "f8", "i8"])
def test_a_member_has_the_figures_that_it_has_alone(cli, rng, rule, kind):
    huge = np.iinfo(kind).max / 8 if kind == "i8" else np.finfo(kind).max / 8
    sizes = {"a": 1, "b": 100, "zero": 0, "huge": huge, "tiny": 1 / huge}
    want = {name: (rng.standard_normal((5, 7)) * size).astype(kind) for name, size in sizes.items()}
    got = {name: (x * (1 + rng.standard_normal(x.shape) / 999)).astype(kind) for name, x in want.items()}
    got["a"][1, 2] = 9 if kind == "i8" else np.nan
    np.savez("got.npz", **got)
    np.savez("want.npz", **want)
    for row in cli.json("compare", "got.npz", "want.npz", *rule, code=1)["details"]["members"]:
        name, code = row["name"], int(row["status"] != "ok")
        alone = cli.json("compare", f"got.npz:{name}", f"want.npz:{name}", *rule, code=code)["details"]
        for key in row.keys() & alone.keys():
            assert row[key] == (pytest.approx(alone[key], rel=1e-5, abs=0) if type(row[key]) is float else alone[key])
    for row in cli.json("info", "got.npz")["details"]["arrays"]:
        assert cli.json("info", row["name"])["details"]["arrays"] == [{k: row[k] for k in row if k != "member"}]


def test_small_members_are_found_among_others_that_lie_between_them(cli):
    want = {f"w{n}": np.full(7 if n == 4 else 3, n, "f4") for n in range(9)}
    save_file(want, "want.safetensors")
    save_file({name: x + x for name, x in want.items()} | {"w6x": np.ones(3, "f4")}, "got.safetensors")
    found = cli.json("compare", "got.safetensors", "want.safetensors", "--exclude", "w2", "--exclude", "w6x", code=1)
    errors = {row["name"]: row["max_error"] for row in found["details"]["members"]}
    assert errors == {f"w{n}": n for n in range(9) if n != 2}


def test_members_that_are_not_numbers_pass_only_as_the_same_bytes(cli):
    for name, label in (("a", "run"), ("b", "run"), ("c", "ran")):
        np.savez(name, w=np.ones(2), label=label)
    cli.run("compare", "a.npz", "b.npz")
    assert "`label`" in cli.run("compare", "a.npz", "c.npz", code=1).err


def test_info_sorts_the_members_and_totals_their_types(cli, model):
    details = cli.json("info", "model")["details"]
    assert [each["member"] for each in details["arrays"]] == [Q, NORM, K, "mask", "none", "scale", "steps"]
    assert details["totals"]["f32"] == {"arrays": 5, "elements": 79, "bytes": 316}
    assert len(cli.json("info", "model", "--include", "layers.*", "--exclude", Q)["details"]["arrays"]) == 2


def test_a_missing_shard_hides_no_other(cli, model):
    os.remove("model/model-00001-of-00002.safetensors")
    out = cli.run("info", "model", code=2).out
    assert f"model:{K} " in out and f"model:{Q}: not read" in out


def test_a_long_table_has_a_line_for_each_member(cli):
    write_shard("a.safetensors", {f"[b]{number}": np.float32([number, 1]) for number in range(50)})
    lines = cli.run("info", "a.safetensors").out.splitlines()
    assert lines[50].split() == ["a.safetensors:[b]49", "2", "f32", "C", "8", "B", "1", "49", *"00000"]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("rule", [(), ("--norm", 1e-3)])
def test_compare_says_where_two_arrays_differ(cli, rng, order, rule):
    want = rng.standard_normal((1100, 1024), "f4")
    got = want.copy(order)
    got[1024:1088, 960:] += 1
    np.save("got.npy", got)
    details = cli.json("compare", "got.npy", want, *rule, code=1)["details"]
    assert (details["wrong"], details["region"]) == (4096, [[1024, 1088], [960, 1024]])


def test_compare_saves_its_map(cli):
    pytest.importorskip("matplotlib")
    cli.run("compare", np.eye(40), 0, "--plot", "map.svg", code=1)
    assert os.path.getsize("map.svg")
