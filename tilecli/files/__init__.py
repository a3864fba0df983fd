"""Arrays on disk: operands as people spell and save them, and results that appear whole or not at all."""

from tilecli.files.atomic import same_file, write_file
from tilecli.files.destination import Destination, Output, create_outputs, in_turn, validate_outputs
from tilecli.files.operands import open_array, operand_path
from tilecli.files.storage import CheckpointError, FileStorage, allow_flow, scratch, verify_unchanged

__all__ = [
    "CheckpointError",
    "Destination",
    "FileStorage",
    "Output",
    "allow_flow",
    "create_outputs",
    "in_turn",
    "open_array",
    "operand_path",
    "same_file",
    "scratch",
    "validate_outputs",
    "verify_unchanged",
    "write_file",
]
