import runpy

import pytest

from support import ROOT

GENERATED = runpy.run_path(str(ROOT / "scripts/generate.py"))["GENERATED"]


@pytest.mark.parametrize("path", GENERATED)
def test_generated_files_are_current(path):
    assert (ROOT / path).read_text() == GENERATED[path](), "run `python scripts/generate.py`"
