"""Arrays on disk: operands as people spell and save them, and results that appear whole or not at all."""

from tilecli.files.atomic import same_file, write_file
from tilecli.files.destination import Destination
from tilecli.files.operands import member_spellings, open_array, operand_path
from tilecli.files.storage import FileStorage, allow_flow, scratch, verify_unchanged

__all__ = [
    "Destination",
    "FileStorage",
    "allow_flow",
    "member_spellings",
    "open_array",
    "operand_path",
    "same_file",
    "scratch",
    "verify_unchanged",
    "write_file",
]
