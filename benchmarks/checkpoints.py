"""A checkpoint's cast, soup and comparison as whole processes, beside a safetensors and PyTorch script and `cp`."""

import json
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from measure import heading, installed, process, python, report, run_sections

# Each script keeps one shard in memory at a time, as a careful user's would.
PEER = """
import json, os, shutil, torch
from safetensors.torch import load_file, save_file
shards = sorted(set(json.load(open("a/model.safetensors.index.json"))["weight_map"].values()))
"""
WRITING = """
os.mkdir("out")
for shard in shards:
    a = load_file(f"a/{shard}")
    %s
    save_file(a, f"out/{shard}", {"format": "pt"})
for name in set(os.listdir("a")) - set(shards):
    shutil.copy(f"a/{name}", "out")
"""
CAST = WRITING % "a = {name: x.to(torch.bfloat16) for name, x in a.items()}"
SOUP = WRITING % "b = load_file(f'b/{shard}'); a = {name: 0.5 * x + 0.5 * b[name] for name, x in a.items()}"
COMPARE = """
for shard in shards:
    a, b = load_file(f"a/{shard}"), load_file(f"b/{shard}")
    for name, x in a.items():
        gap = x - b[name]
        gap.abs().max().item()
        assert gap.norm() <= 0.01 * b[name].norm()
"""
# The shapes of one shard's members, and the number of shards.
LAYERS = [(2048, 2048)] * 2 + [(512, 2048)] * 2 + [(8192, 2048)] * 3 + [(2048,)] * 2, 4
EXPERTS = [(32, 64)] * 625, 160


@contextmanager
def models(shapes, count):
    """A folder with two f32 models, `a` and `b`, whose weights differ by a thousandth."""
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    with tempfile.TemporaryDirectory() as root:
        for folder, factor in ((Path(root, "a"), 1), (Path(root, "b"), 1.001)):
            folder.mkdir()
            weight_map = {}
            for number in range(count):
                shard = f"model-{number + 1:05}-of-{count:05}.safetensors"
                members = {f"layers.{number}.{index}.weight": x * factor for index, x in enumerate(arrays)}
                save_file(members, folder / shard, {"format": "pt"})
                weight_map |= dict.fromkeys(members, shard)
            (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
            (folder / "config.json").write_text('{"dtype": "float32"}')
        yield Path(root)


def race(shapes, count, targets):
    gibibytes = sum(4 * np.prod(shape) for shape in shapes) * count / 2**30
    heading(f"A checkpoint of {len(shapes) * count:,} f32 members in {count} shards, {gibibytes:.2f} GiB, on cpu")
    cases = {
        "cast to bf16": ("cast a --dtype bf16 -o out --backend cpu", CAST),
        "soup": ("axpby a b --alpha 0.5 --beta 0.5 -o out --backend cpu", SOUP),
        "compare": ("compare a b --norm 0.01", COMPARE),
    }
    with models(shapes, count) as folder:

        def timed(words):
            return process(words, folder, 3, lambda: shutil.rmtree(folder / "out", ignore_errors=True))

        copying, _ = timed(["cp", "-r", "--reflink=never", "a", "out"])
        for case, (words, script) in cases.items():
            ours, peak = timed(["tilecli", *words.split(), "-q"])
            if installed("torch"):
                theirs, their_peak = timed(python(PEER + script))
                report(case, ours, "PyTorch", theirs, targets[0], f"{peak:.0f} MiB against {their_peak:.0f}")
            report(case, ours, "cp of one operand", copying, targets[1], f"{peak:.0f} MiB")


if __name__ == "__main__":
    run_sections(__doc__, layers=lambda: race(*LAYERS, (3, 0.67)), experts=lambda: race(*EXPERTS, (None, None)))
