"""Stands in for a checkpoint that an earlier job of the batch will write, while later jobs are checked."""

import os

from tilecli.checkpoints.reading import Checkpoint
from tilecli.errors import InputError
from tilecli.files import CheckpointError
from tilecli.files.archives import no_such_member
from tilecli.files.failures import placed
from tilecli.files.operands import part_of
from tilecli.files.spelling import split_indexes, split_type
from tilecli.views import View


def planned_operand(checkpoint: Checkpoint, rest: str, inner_path: str = "") -> View:
    """Does what `open_array` will do. `inner_path` names a file in its folder, and `rest` is what follows the path."""
    if inner_path:
        checkpoint = _file_of(checkpoint, inner_path)
    rest, indexes = split_indexes(rest, lambda text: text[1:] in checkpoint.members)
    name, retyping = (rest[1:], None) if rest[1:] in checkpoint.members else split_type(rest)
    if name is None and (checkpoint.kind != "archive" or len(checkpoint.members) > 1):
        error = CheckpointError.listing(checkpoint.members, checkpoint.path, checkpoint.path)
        error.planned = checkpoint
        raise InputError(error.message, error.hint, error.place) if rest or indexes else error
    with placed(checkpoint.path):
        if name is not None and name not in checkpoint.members:
            raise no_such_member(name, checkpoint.members)
        member = checkpoint.members[next(iter(checkpoint.members)) if name is None else name]
        if retyping and (retyping.shape is not None or retyping.dtype.size != member.layout.width):
            raise InputError(f"`{rest}` does not fit it", "`@` reads the same bits as another type of the same width")
        dtype = retyping.dtype if retyping else member.view().dtype
        return part_of(View.dense(object(), dtype, member.shape), indexes)


def _file_of(folder: Checkpoint, name: str) -> Checkpoint:
    """Returns what the folder's index, or one of its shards, will hold."""
    part = Checkpoint(os.path.join(folder.path, name), "index" if name == folder.index_name else "archive")
    part.index_name = name if name == folder.index_name else None
    for shard in folder.shards:
        if name in (folder.index_name, shard.name):
            part.add(shard)
    if not part.shards:
        raise InputError("the job that writes its folder writes no such shard", "check the path", part.path)
    return part
