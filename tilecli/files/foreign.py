"""Names the files that people mistake for arrays, and says how to convert each.

A hint holds code to be pasted, so it names the user's own file, and writes to a name that is not taken.
"""

import os
import re
import shlex
from collections.abc import Collection
from itertools import count

from tilecli.errors import InputError
from tilecli.files.sources import ByteSource, Cursor, DiskFile

_HEAD = 4096


def _saving(array: str, where: str = "") -> str:
    return f"convert it in Python: `numpy.save({{npy!r}}, {array})`{where}"


def _unpacking(program: str) -> str:
    return f"unpack it: `{program} -dc {{shell_path}} > {{unpacked}}`"


_HDF5 = _saving("h5py.File({path!r})[NAME][()]", ", with the name of its dataset")
_IMAGE = _saving("numpy.asarray(PIL.Image.open({path!r}))")
_PYTORCH = (
    "a PyTorch checkpoint, which is a pickle, and tilecli never loads those",
    "convert it in Python: `safetensors.torch.save_file({{name: tensor.contiguous().clone() for name, tensor in "
    "torch.load({path!r}, 'cpu', weights_only=True).items()}}, {safetensors!r})`; "
    "if it holds one tensor, or more than the weights, pass a dictionary of the tensors that you want",
)
# The pattern of a file's first bytes, what the file is, and the template of the hint. The first match counts.
_SIGNATURES = (
    (rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19", *_PYTORCH),
    (
        rb"\x80[\x02-\x05](\x95.{6}\0\0|[c(\]}][\w(\]}q\x80-\x8c])",
        "a Python pickle, which tilecli never loads",
        "if you trust it, " + _saving("pickle.load(open({path!r}, 'rb'))"),
    ),
    (rb"\x1f\x8b\x08", "compressed with gzip", _unpacking("gzip")),
    (rb"BZh[1-9]", "compressed with bzip2", _unpacking("bzip2")),
    (rb"\xfd7zXZ", "compressed with xz", _unpacking("xz")),
    (rb"\x28\xb5\x2f\xfd", "compressed with zstd", _unpacking("zstd")),
    (rb".{257}ustar", "a tar archive", "unpack it: `tar -xf {shell_path}`"),
    (
        rb"MATLAB 7\.3",
        "a MATLAB 7.3 file, which is HDF5",
        _saving("h5py.File({path!r})[NAME][()].T", ", with the name of its variable"),
    ),
    (rb"MATLAB \d", "a MATLAB file", _saving("scipy.io.loadmat({path!r})[NAME]", ", with the name of its variable")),
    (rb"(.{512}|.{1024}|.{2048})?\x89HDF\r\n", "an HDF5 file", _HDF5),
    (rb"CDF[\1\2\5]", "a NetCDF file", _saving("xarray.open_dataset({path!r})[NAME]", ", with its variable's name")),
    (rb"SIMPLE  =", "a FITS file", _saving("astropy.io.fits.getdata({path!r})")),
    (rb"II[*+]\0|MM\0[*+]", "a TIFF image", _saving("tifffile.imread({path!r})")),
    (rb"\x89PNG", "a PNG image", _IMAGE),
    (rb"\xff\xd8\xff[\xdb\xe0-\xef]", "a JPEG image", _IMAGE),
    (rb"RIFF....WAVE", "a WAV recording", _saving("scipy.io.wavfile.read({path!r})[1]")),
    (rb".{128}DICM", "a DICOM image", _saving("pydicom.dcmread({path!r}).pixel_array")),
    (rb".{344}n\+1\0|.{4}n\+2\0", "a NIfTI image", _saving("nibabel.load({path!r}).get_fdata()")),
    (rb"PAR1", "a Parquet table", _saving("pandas.read_parquet({path!r}).to_numpy(float)")),
    (rb"ARROW1", "an Arrow table", _saving("pandas.read_feather({path!r}).to_numpy(float)")),
    (rb"GGUF", "a GGUF model", "use the model's .safetensors files"),
    (
        rb"%%MatrixMarket",
        "a Matrix Market file",
        _saving("scipy.sparse.coo_array(scipy.io.mmread({path!r})).toarray()"),
    ),
    (rb"version https://git-lfs", "a Git LFS pointer, not the data", "fetch the data with `git lfs pull`"),
    (rb"/annex/objects/", "a git-annex pointer, not the data", "fetch the data with `git annex get {shell_path}`"),
    (
        rb"(\xef\xbb\xbf)?(\xef\xbf\xbd|\xc2\x93|\xe2\x80\x9c|\?)NUMPY|\xff\xfe..N\0U\0M\0P\0Y",
        "a .npy file that was spoilt by being handled as text",
        "copy or write it again in binary mode",
    ),
    (rb"(?i)\s*<(!doctype html|html|\?xml)", "a web page or XML, not the data", "download the file itself again"),
    (
        rb'\s*\{\s*"(metadata".*")?weight_map"',
        "the JSON index of a sharded checkpoint",
        "name one of the .safetensors files that it lists",
    ),
    (rb"\s*\[\s*[-\d\[][-+\d\s.,eE\[\]]*\Z", "JSON", _saving("json.load(open({path!r}))")),
    (rb'\s*\{\s*"', "JSON", _saving("json.load(open({path!r}))[NAME]", ", with the key of its numbers")),
)
_TEXT = rb"\xff\xfe.\0|\xfe\xff\0|[^\0-\x08\x0e-\x1f]+\Z"
# The pattern of a name that gives a zip file away, what the file is, and the template of the hint.
_ZIP_SIGNATURES = (
    (r"([^/]*/)?data\.pkl", *_PYTORCH),
    (r"xl/workbook\.xml", "an Excel workbook", _saving("pandas.read_excel({path!r}, header=None).to_numpy(float)")),
    (r"model\.weights\.h5", "a Keras model", "unzip it; its weights are in an HDF5 file"),
    (r"\.zarray|zarr\.json", "a Zarr store", _saving("zarr.open(zarr.storage.ZipStore({path!r}), mode='r')[...]")),
)
_ZIP_NAMES = re.compile("|".join(f"(?:{pattern})" for pattern, _, _ in _ZIP_SIGNATURES))


def refusal(source: ByteSource, spelling: str) -> InputError:
    """Returns the error for a file in none of tilecli's formats. `spelling` is its path as the user wrote it."""
    head = Cursor(source).read(_HEAD)
    if not head:
        return InputError("it is empty", "check that the program that writes it has finished")
    for pattern, what, hint in _SIGNATURES:
        if re.match(pattern, head, re.DOTALL):
            return _refusal(what, hint, source)
    if re.match(_TEXT, head, re.DOTALL):
        return _refusal("text, such as a CSV file, and not a .npy array", _text_hint(head), source)
    hint = f"if it is a raw dump, give its own type and shape after its name, as in `{spelling}@f32:128x256`"
    return InputError("it is not a .npy, .npz or .safetensors file", hint)


def archive_refusal(names: Collection[str], source: ByteSource) -> InputError | None:
    """Returns the error for a zip file of another program, such as PyTorch, which its members' names give away."""
    telling = next(filter(_ZIP_NAMES.fullmatch, names), "")
    found = (entry for pattern, *entry in _ZIP_SIGNATURES if re.fullmatch(pattern, telling))
    return next((_refusal(what, hint, source) for what, hint in found), None)


def sparse_refusal(names: Collection[str], source: ByteSource) -> InputError | None:
    """Returns the error for a SciPy sparse matrix, none of whose members is the matrix."""
    if not all(name in names for name in ("format", "shape", "data")):
        return None
    return _refusal("a SciPy sparse matrix", _saving("scipy.sparse.load_npz({path!r}).toarray()"), source)


def folder_refusal(path: str) -> InputError:
    """Returns the error for a folder that was given as an operand."""
    if any(os.path.exists(os.path.join(path, name)) for name in (".zarray", "zarr.json")):
        return InputError("it is a Zarr store", _filled(_saving("zarr.open({path!r}, mode='r')[...]"), path), path)
    if os.path.isfile(pickled := os.path.join(path, "pytorch_model.bin")) or os.path.isfile(f"{pickled}.index.json"):
        hint = "download its .safetensors files, or load it with transformers and call `save_pretrained`"
        return InputError("its weights are PyTorch pickles, which tilecli never loads", hint, path)
    message = "it is a folder, and holds no model's .safetensors files"
    return InputError(message, "name a file or a folder in it; a batch's `each` takes many", path)


def free_name(path: str, suffix: str) -> str:
    """Returns the path with another suffix, and with a number too if a file has that name already."""
    stem = os.path.splitext(path.rstrip("/"))[0].removesuffix(suffix)
    names = (f"{stem}-{number}{suffix}" if number > 1 else stem + suffix for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def _refusal(what: str, hint: str, source: ByteSource) -> InputError:
    if isinstance(source, DiskFile) and source.location:
        return InputError(f"it is {what}", _filled(hint, source.path))
    return InputError(f"it is {what}", "for a file `input` that holds it, " * ("{" in hint) + _filled(hint, "input"))


def _filled(hint: str, path: str) -> str:
    inner_suffix = os.path.splitext(os.path.splitext(path)[0])[1]
    return hint.format(
        path=path,
        shell_path=shlex.quote(os.path.join(".", path) if path.startswith("-") else path),
        npy=free_name(path, ".npy"),
        safetensors=free_name(path, ".safetensors"),
        unpacked=shlex.quote(free_name(path, inner_suffix or ".npy")),
    )


# A row starts with a number, or has one for a whole cell. One with a missing value then fails, and is not skipped.
_ROW_OF_NUMBERS = re.compile(r'"?\s*[-+\u2212]?(\.?\d|(?i:nan|inf|infinity)\b)|.*[\t;,]\s*[-+]?[\d.]+\s*([\t;,]|$)')


def _text_hint(head: bytes) -> str:
    """Returns the template of a `loadtxt` call with the options that a table's first lines call for.

    With its defaults, `loadtxt` fails on commas and on a row of headings.
    """
    encoding = "utf-16" if head.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    lines = head.decode(encoding, "replace").splitlines()
    first_row = next((at for at, line in enumerate(lines) if _ROW_OF_NUMBERS.match(line)), None)
    if first_row is None:
        return "if it holds numbers, read them in Python and write them with `numpy.save`"
    rows = "\n".join(lines[first_row:])
    delimiter = next((mark for mark in "\t;," if mark in lines[first_row]), None)
    options = {
        f"delimiter={delimiter!r}": delimiter,
        f"skiprows={first_row}": first_row,
        "quotechar='\"'": '"' in rows,
        "converters=lambda cell: float(cell.replace(',', '.'))": delimiter != "," and "," in rows,
        f"encoding={encoding!r}": not head.isascii(),
    }
    # pandas and R write the rows' names first, under an empty heading.
    has_names = first_row and delimiter and lines[first_row - 1].split(delimiter)[0] in ("", '""')
    call = f"numpy.loadtxt({', '.join(['{path!r}', *filter(options.get, options)])})"
    return _saving(call + "[..., 1:]" * bool(has_names))
