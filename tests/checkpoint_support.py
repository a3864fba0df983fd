"""Writes and reads checkpoints with the safetensors library and NumPy alone."""

import json
from pathlib import Path

import numpy as np
import safetensors

from support import TYPES

Q, K, NORM = "layers.0.q_proj.weight", "layers.10.k_proj.weight", "layers.2.norm.weight"
INDEX = "model.safetensors.index.json"
_STORED = {"F32": "f4", "F16": "f2", "F64": "f8", "I64": "i8", "U8": "u1", "BF16": TYPES["bf16"]}
_STORED["F8_E4M3"] = TYPES["e4m3"]


def write_shard(path, members, metadata=None):
    codes = {np.dtype(kind): code for code, kind in _STORED.items()}
    header, end = {"__metadata__": metadata} if metadata else {}, 0
    for name, x in members.items():
        header[name] = {"dtype": codes[x.dtype], "shape": x.shape, "data_offsets": [end, end := end + x.nbytes]}
    text = json.dumps(header).encode()
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + b"".join(x.tobytes() for x in members.values()))


def write_model(folder, *shards):
    """Returns all the members."""
    names = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    for name, members in zip(names, shards, strict=True):
        write_shard(Path(folder, name), members, {"format": "pt"})
    weight_map = {member: name for name, members in zip(names, shards, strict=True) for member in members}
    Path(folder, INDEX).write_text(json.dumps({"metadata": {"total_size": 1, "note": 2}, "weight_map": weight_map}))
    Path(folder, "config.json").write_text('{"torch_dtype": "float32", "text_config": {"dtype": "float32"}}')
    Path(folder, "tokenizer.json").write_text("{}")
    return {name: x for members in shards for name, x in members.items()}


def small_model(rng, folder="model"):
    def draw(*shape):
        return rng.standard_normal(shape).astype("f4")

    first = {Q: draw(6, 6), "steps": np.array([2**60 + 1]), "scale": draw(), "none": draw(0, 3)}
    return write_model(folder, first, {K: draw(6, 6), NORM: draw(6), "mask": np.arange(3, dtype="u1")})


def read(path):
    """Returns the members of an archive, or of all the shards in a folder."""
    if str(path).endswith(".npz"):
        return dict(np.load(path))
    files = sorted(Path(path).glob("*.safetensors")) if Path(path).is_dir() else [Path(path)]
    found = [each for file in files for each in safetensors.deserialize(file.read_bytes())]
    return {name: np.frombuffer(x["data"], _STORED[x["dtype"]]).reshape(x["shape"]) for name, x in found}


def snapshot():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
