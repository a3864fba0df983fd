import itertools
import os
import textwrap
from pathlib import Path

import numpy as np
import pytest

import tilecli


class Killed(BaseException):
    pass


class Batch:
    """A batch file in work/, beside x.npy and y.npy."""

    path = "work/batch.yaml"

    def __init__(self, cli):
        self.cli = cli
        self.x, self.y = np.arange(1, 13, dtype="f4").reshape(3, 4), np.full((3, 4), 0.5, "f4")
        self.save("x.npy", self.x)
        self.save("y.npy", self.y)

    def save(self, name, array):
        tilecli.save(f"work/{name}", array)

    def load(self, name):
        return tilecli.load(f"work/{name}")

    def has(self, name):
        return Path("work", name).exists()

    def text(self, text, **how):
        Path(self.path).write_text(textwrap.dedent(text).lstrip("\n"), **how)
        return self

    def jobs(self, *jobs, defaults=None):
        """Job n is on line n + 1."""
        lines = ["jobs:", *(f"  - {{{job}}}" for job in jobs), f"defaults: {{{defaults or ''}}}"]
        return self.text("\n".join(lines))

    def run(self, *options, code=0):
        return self.cli.json("run", self.path, *options, code=code)["jobs"]

    def run_until(self, moment, *options, suffixes=(".npy", ".npz", ".json")):
        """Dies just before (at even moments) or after a file gets its name. Gives False if the run ends first."""
        moments = itertools.count()

        def dying(give_name):
            def call(old, new, **how):
                counts = new.endswith(suffixes)
                if counts and next(moments) == moment:
                    raise Killed
                give_name(old, new, **how)
                if counts and next(moments) == moment:
                    raise Killed

            return call

        with pytest.MonkeyPatch.context() as patch:
            for name in ("replace", "link"):
                patch.setattr(os, name, dying(getattr(os, name)))
            try:
                self.run(*options)
            except Killed:
                return True
        return False

    def statuses(self, *options, code=0):
        return " ".join(record["status"] for record in self.run(*options, code=code))

    def refusal(self, *options, code=2):
        """The message, once it is seen that nothing was written."""

        def times():
            # A run that looks for its cluster has begun, and its state says so.
            paths = (p for p in Path("work").rglob("*") if not ("--scheduler" in options and ".state" in str(p)))
            return {path: path.stat().st_mtime_ns for path in paths}

        before = times()
        message = self.cli.run("run", self.path, *options, code=code).err
        assert times() == before
        return message


@pytest.fixture
def batch(cli):
    return Batch(cli)
