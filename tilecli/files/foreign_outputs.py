"""Refuses an output whose suffix promises a format that tilecli does not write."""

import math
import os
import re
import shlex

from tilecli.errors import InputError
from tilecli.files.foreign import free_name
from tilecli.views import Shape
from tilecli_kernels.dtypes import DType

# Suffixes, what they promise, and Python that writes such a file at `path` from an `array`, or from its `rows`.
_FORMATS = (
    ("csv", "CSV text", "numpy.savetxt({path!r}, {rows}, '%s', ',')"),
    ("tsv tab", "tab-separated text", "numpy.savetxt({path!r}, {rows}, '%s', '\\t')"),
    ("txt text", "text", "numpy.savetxt({path!r}, {rows}, '%s')"),
    ("json", "JSON", "pathlib.Path({path!r}).write_text(json.dumps({array}.tolist()))"),
    ("h5 hdf5 hdf he5 h5ad", "an HDF5 file", "with h5py.File({path!r}, 'a') as file: file['result'] = {array}"),
    ("mat", "a MATLAB file", "scipy.io.savemat({path!r}, {{'result': {array}}})"),
    ("tif tiff", "a TIFF image", "tifffile.imwrite({path!r}, {array})"),
    ("fits fit fts", "a FITS file", "astropy.io.fits.writeto({path!r}, {array})"),
    ("pt pth ckpt", "a PyTorch pickle", "torch.save(torch.from_numpy({array}), {path!r})"),
    ("pkl pickle joblib", "a Python pickle", "pathlib.Path({path!r}).write_bytes(pickle.dumps({array}))"),
    ("mtx", "a Matrix Market file", "scipy.io.mmwrite({path!r}, {rows})"),
    ("raw", "a raw dump", "{stored}.tofile({path!r})"),
    ("nc nc4 cdf", "a NetCDF file", None),
    ("zarr", "a Zarr store", None),
    ("parquet feather arrow orc avro", "a table of columns", None),
    ("xls xlsx ods", "a spreadsheet", None),
    ("png jpg jpeg gif bmp webp exr pgm ppm svg dcm nii nrrd mrc", "an image", None),
    ("wav flac mp3 mp4", "a recording", None),
    ("gguf onnx pb tflite keras", "a model", None),
    ("rds rdata jld jld2", "another language's data file", None),
    ("yaml yml toml xml html md pdf jsonl py ipynb", "a document", None),
    ("zip tar tgz 7z rar", "another kind of archive", None),
    ("gz bz2 xz zst lz4", "a compressed file", None),
)
_BY_SUFFIX = {suffix: (what, code) for suffixes, what, code in _FORMATS for suffix in suffixes.split()}
_COMPRESSORS = {"gz": "gzip", "bz2": "bzip2", "xz": "xz", "zst": "zstd", "lz4": "lz4"}
# The suffix may have a member's name after it, as in `out.h5:weights`.
_SUFFIX = re.compile(r"\.(\w+)\s*(:[^.]*)?\Z")


def has_foreign_suffix(path: str) -> bool:
    found = _SUFFIX.search(path)
    return bool(found and found[1].lower() in _BY_SUFFIX)


def require_own_suffix(path: str, dtype: DType, shape: Shape) -> None:
    """Raises if .npy bytes at this path would pass for another format. The hint converts an array of this kind."""
    found = _SUFFIX.search(path)
    if not found or (suffix := found[1].lower()) not in _BY_SUFFIX or os.path.isdir(path[: found.end(1)]):
        return
    what, code = _BY_SUFFIX[suffix]
    wanted = path[: found.end(1)]
    npy = free_name(wanted, ".npy")
    hint = f"call it `{os.path.basename(npy)}`"
    if code:
        stored = f"tilecli.load({npy!r})"
        array = f"{stored}.astype('f4')" if dtype.is_narrow else stored
        rows = array if len(shape) == 2 else f"{array}.reshape{_as_rows(shape)}"
        hint += f", then convert that in Python: `{code.format(path=wanted, stored=stored, array=array, rows=rows)}`"
    elif suffix in _COMPRESSORS:
        hint += f", then compress that: `{_COMPRESSORS[suffix]} -c {shlex.quote(npy)} > {shlex.quote(wanted)}`"
    if suffix in ("json", "xml", "md"):
        hint += "; a record of the job is written by --report"
    raise InputError(f"its suffix stands for {what}, and tilecli writes only .npy, .npz and .safetensors", hint, path)


def _as_rows(shape: Shape) -> Shape:
    """Returns the shape of a table of the array: a row for each run along the last axis, and a vector as a column."""
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (math.prod(shape), 1)
