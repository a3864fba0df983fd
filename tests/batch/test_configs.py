"""The batches that ship, the manual's, and the schema."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import yaml

from support import ROOT
from tilecli.batch.schema import schema

CONFIGS = sorted((ROOT / "configs").glob("*.yaml"))


def small(name):
    """With each extent of 1000 or more cut to about a hundredth."""
    text = (ROOT / "configs" / name).read_text()
    return re.sub(r"(?<=shape: )[0-9x]+", lambda shape: re.sub(r"(?<=[0-9]{2})[0-9]{2}", "", shape[0]), text)


def test_the_demo(batch):
    shown = batch.text(small("demo.yaml")).cli.run("run", batch.path).out
    np.testing.assert_array_equal(
        batch.load("out/z-f32.npy"), 2 * batch.load("out/x.npy") + batch.load("out/y.npy") / 2
    )
    assert "axpby[bf16]" in shown and "5 ok; 3 checked against the reference" in shown


def test_the_ci_gate(batch):
    assert set(batch.text(small("ci.yaml")).statuses().split()) == {"ok"}


def test_newton_schulz_brings_singular_values_near_one(batch):
    batch.text(small("newton-schulz.yaml")).run()
    singular = np.linalg.svd(batch.load("out/orthogonal.npy").astype("f8"), compute_uv=False)
    assert singular.min() > 0.6 and singular.max() < 1.3


def test_the_gpu_acceptance(batch):
    sizes = [f"--set={size}" for size in ("n=81", "order=40", "columns=10", "bench_n=81", "bench_order=40")]
    batch.text((ROOT / "configs/gpu-acceptance.yaml").read_text())
    assert "would run" in batch.cli.run("run", batch.path, "--dry-run").out
    # smoke has tests of its own.
    records = batch.run(*sizes, "--backend", "cpu", "--only", "same-*,trmm,trsm,bandwidth")
    assert max(max(record["shape"] or [0]) for record in records) == 81
    assert {record["status"] for record in records} == {"ok"} and len(records) > 20


def test_the_manual_has_a_batch_that_runs(batch):
    example = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/batches.md").read_text(), re.DOTALL)[1]
    for name in ("shards/0.npy", "shards/1.npy"):
        batch.save(name, batch.x)
    assert set(batch.text(example).statuses().split()) == {"ok"}


@pytest.fixture(scope="module")
def validator():
    return pytest.importorskip("jsonschema").Draft7Validator(schema())


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_the_schema_takes_each_config(validator, path):
    validator.validate(yaml.safe_load(Path(path).read_text()))


@pytest.mark.parametrize(
    "document",
    [
        {"jobs": [{"op": "axpby", "alpah": 2}]},
        {"jobs": [{"op": "add", "uplo": "lower"}]},
        {"jobs": [{"op": "axpby", "alpha": [2]}]},
        {"jobs": [{"op": "run"}]},
        {"jobs": [{"op": "gen"}], "defaults": {"chekc": True}},
        {"jobs": []},
        {"jobs": [{"op": "Axpby", "alpah": 2}]},
        {"jobs": [{"op": "gen", "shape": 2}], "vars": {"n": {"a": 1}}},
        {"jobs": [{"op": "gen", "shape": 2}], "vars": {"2n": 1}},
    ],
)
def test_the_schema_refuses_what_run_refuses(batch, validator, document):
    assert not validator.is_valid(document)
    assert "batch.yaml:1" in batch.text(json.dumps(document)).refusal()
