"""Opens a path for reading: a regular file, standard input or another pipe."""

import errno
import os
import stat
from itertools import islice
from weakref import WeakValueDictionary

from tilecli.errors import InputError, nearest
from tilecli.files.failures import disk_error, require_file_name
from tilecli.files.sources import ByteSource, DiskFile, Spool
from tilecli.files.spelling import plausible_slips

# A pipe can be read once, so operands that name the same one share it.
_pipes: WeakValueDictionary[tuple[int, int], Spool] = WeakValueDictionary()


def open_source(path: str, base: str = "") -> ByteSource:
    """Opens a path, or standard input for `-`. A path that cannot be opened is refused as bad input.

    Hints spell paths relative to the folder `base`, as the user did.
    """
    require_file_name(path)
    is_stdin = path == "-"
    name = "standard input" if is_stdin else path
    try:
        status = os.stat(0 if is_stdin else path)
        if stat.S_ISDIR(status.st_mode):
            from tilecli.files import foreign

            raise foreign.folder_refusal(path)
        identity = (status.st_dev, status.st_ino)
        if spool := _pipes.get(identity):
            return spool
        descriptor = os.dup(0) if is_stdin else os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        raise InputError("no such file", _missing_hint(path, base), name) from None
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise disk_error(error, "open it", name) from None
        raise InputError(f"cannot open it: {error.strerror}", "check the path and its permissions", name) from None
    if stat.S_ISREG(status.st_mode) and not (is_stdin and os.lseek(descriptor, 0, os.SEEK_CUR)):
        return DiskFile(name, descriptor, is_named=not is_stdin)
    pipe = ByteSource(name, descriptor)
    if os.isatty(descriptor):
        raise InputError("it is a terminal, not an array", "pipe a .npy file in, or name one", name)
    from tilecli.files.pipes import Inlet

    spool = _pipes[identity] = Inlet(pipe)
    return spool


def _missing_hint(path: str, base: str) -> str:
    folder, name = os.path.split(path)
    if os.path.islink(path):
        return f"it is a link to `{os.readlink(path)}`, which is missing"
    try:
        with os.scandir(folder or ".") as entries:
            names = [entry.name for entry in islice(entries, 2000)]
    except OSError:
        return f"there is no folder `{folder}` to read; check the path"
    arrays = (each for each in names if each.endswith((".npy", ".npz", ".safetensors")))
    by_stem = {os.path.splitext(each)[0]: each for each in plausible_slips(name, arrays)}
    stem = name if name in by_stem else nearest(os.path.splitext(name)[0], by_stem)
    if stem is None:
        return "check the path"
    return f"did you mean `{os.path.join(folder, by_stem[stem]).removeprefix(os.path.join(base, ''))}`?"
