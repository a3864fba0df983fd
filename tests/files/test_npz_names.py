"""The names of the files in a .npz archive that tilecli writes."""

import zipfile

import numpy as np
from safetensors.numpy import save_file


def test_a_rewritten_archive_keeps_every_name(cli):
    np.savez("a.npz", x=np.ones(2), text=np.array(["a"]), pickled=np.array([{}]), records=np.zeros(1, "f4,i2"))
    with zipfile.ZipFile("a.npz", "a") as archive:
        archive.writestr("README.txt", "notes")
        names = sorted(archive.namelist())
    cli.run("mul", "a.npz", "2", "--include", "x", "-o", "a.npz")
    with zipfile.ZipFile("a.npz") as archive:
        assert sorted(archive.namelist()) == names
        assert archive.read("README.txt") == b"notes"


def test_a_name_that_zip_would_cut_is_refused(cli):
    save_file({"a\0b": np.ones(2), "a\0c": np.ones(2)}, "a.safetensors")
    assert "cannot hold the name" in cli.run("mul", "a.safetensors", "2", "-o", "a.npz", code=2).err
