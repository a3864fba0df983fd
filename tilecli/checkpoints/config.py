"""Reads and edits a model's config.json."""

import os
from collections import Counter
from collections.abc import Iterable
from math import prod
from typing import Any

from tilecli.checkpoints.reading import Checkpoint, Member
from tilecli.files.layout import NamedArray
from tilecli.files.models import read_json
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

CONFIG = "config.json"
Config = dict[str, Any]
# transformers builds a model in the type that its config names, and can do so only in these.
_MODEL_TYPES = (dtypes.F16, dtypes.BF16, dtypes.F32, dtypes.F64)
_TYPE_NAMES = {dtype.numpy_name for dtype in dtypes.REALS}
_TYPE_KEYS = ("dtype", "torch_dtype")
# The types in these are not those of the weights.
_OTHER_SETTINGS = ("quantization_config", "transformers.js_config")


def read_config(checkpoint: Checkpoint) -> Config | None:
    """Returns the config of a model's folder, if it has one."""
    path = os.path.join(checkpoint.folder, CONFIG)
    return read_json(path) if checkpoint.kind == "folder" and checkpoint.is_written and os.path.exists(path) else None


def main_type(arrays: Iterable[NamedArray | Member]) -> DType | None:
    """Returns the type of most of the elements that are stored in a type in which a model can be built."""
    counts = Counter[DType]()
    for (dtype, shape), repeats in Counter((array.dtype, array.shape) for array in arrays).items():
        if dtype and dtype in _MODEL_TYPES:
            counts[dtype] += prod(shape) * repeats
    return max(counts, key=counts.__getitem__, default=None)


def with_type(config: Config, dtype: DType) -> Config:
    """Returns a config that names another type for the model and for its parts, such as `text_config`."""

    def edited(key: str, value: Any) -> Any:
        if key in _TYPE_KEYS and str(value).removeprefix("torch.") in _TYPE_NAMES:
            return dtype.numpy_name
        return with_type(value, dtype) if isinstance(value, dict) and key not in _OTHER_SETTINGS else value

    return {key: edited(key, value) for key, value in config.items()}
