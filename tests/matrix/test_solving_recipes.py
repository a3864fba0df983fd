"""The recipes of docs/solving.md give what NumPy gives."""

import re
import shlex
import shutil

import numpy as np

from support import ROOT


def test_the_recipes_agree_with_numpy(cli):
    shutil.copytree(ROOT / "configs", "configs")
    recipes = (ROOT / "docs/solving.md").read_text().partition("## Recipes")[2].replace("\\\n", " ")
    for line in re.findall(r"^tilecli (.*)", recipes, re.MULTILINE):
        cli.run(*shlex.split(line))
    x, y = np.load("x.npy").astype("f8"), np.load("y.npy")
    np.testing.assert_allclose(np.load("coefficients.npy"), np.linalg.lstsq(x, y, rcond=None)[0], atol=1e-12)
    np.testing.assert_allclose(np.cov(np.load("white.npy").T), np.eye(20), atol=1e-5)
    hessian = x.T @ x
    damped = hessian + 0.01 * hessian.diagonal().mean() * np.eye(20)
    np.testing.assert_allclose(np.load("u.npy"), np.linalg.cholesky(np.linalg.inv(damped)).T, atol=1e-7)
    variance = np.load("configs/out/gp-variance.npy")
    assert variance.shape == (500, 1)
    assert 0 < variance.min() < variance.max() < 0.05
