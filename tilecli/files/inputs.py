"""Opens a path for reading: a regular file, standard input or another pipe."""

import os
import stat
from itertools import islice
from weakref import WeakValueDictionary

from tilecli.errors import InputError
from tilecli.files.failures import require_file_name
from tilecli.files.sources import DiskFile, Source, Spool

# A pipe can be read once, so operands that name the same one share it.
_pipes: WeakValueDictionary[tuple[int, int], Spool] = WeakValueDictionary()


def open_source(path: str) -> Source:
    require_file_name(path)
    is_stdin = path == "-"
    name = "standard input" if is_stdin else path
    try:
        status = os.stat(0 if is_stdin else path)
        if stat.S_ISDIR(status.st_mode):
            raise InputError("it is a folder, not an array", "name a file in it; a batch's `each` takes many", name)
        identity = (status.st_dev, status.st_ino)
        if spool := _pipes.get(identity):
            return spool
        descriptor = os.dup(0) if is_stdin else os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        raise InputError("no such file", _missing_hint(path), name) from None
    except OSError as error:
        raise InputError(f"cannot open it: {error.strerror}", "check the path and its permissions", name) from None
    if stat.S_ISREG(status.st_mode) and not (is_stdin and os.lseek(descriptor, 0, os.SEEK_CUR)):
        return DiskFile(name, descriptor, is_named=not is_stdin)
    pipe = Source(name, descriptor)
    if os.isatty(descriptor):
        raise InputError("it is a terminal, not an array", "pipe a .npy file in, or name one", name)
    from tilecli.files.pipes import Inlet

    spool = _pipes[identity] = Inlet(pipe)
    return spool


def _missing_hint(path: str) -> str:
    import difflib

    folder, name = os.path.split(path)
    if os.path.islink(path):
        return f"it is a link to `{os.readlink(path)}`, which is missing"
    try:
        with os.scandir(folder or ".") as entries:
            names = [entry.name for entry in islice(entries, 2000)]
    except OSError:
        return f"there is no folder `{folder}` to read; check the path"
    nearest = [name + ".npy"] if name + ".npy" in names else difflib.get_close_matches(name, names, 1, 0.85)
    return f"did you mean `{os.path.join(folder, nearest[0])}`?" if nearest else "check the path"
