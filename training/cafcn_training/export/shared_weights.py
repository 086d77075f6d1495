"""Points a graph's weights at the safetensors files that PyTorch reads, so that each is stored once."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from cafcn_deploy.types import Array

_SMALLEST = 256  # elements; below this a pointer costs as much as the values
_TYPES: dict[str, tuple[type, int]] = {"F16": (np.float16, TensorProto.FLOAT16), "F32": (np.float32, TensorProto.FLOAT)}


def share_weights(model: onnx.ModelProto, files: dict[str, Path]) -> onnx.ModelProto:
    """Weights are matched by value, since simplifying renames and transposes them."""
    known = dict(entry for name, path in files.items() for entry in _index(name, path))
    graph, prologue = model.graph, []
    for tensor in graph.initializer:
        if tensor.data_type != TensorProto.FLOAT or np.prod(tensor.dims) < _SMALLEST:
            continue
        values, name = numpy_helper.to_array(tensor), tensor.name
        forms = [(values, False), (values.T, True)] if values.ndim == 2 else [(values, False)]
        for form, transposed in forms:
            if match := known.get(_digest(form)):
                tensor.CopyFrom(match)
                tensor.name = f"{name}/stored"
                tensor.dims[:] = form.shape
                widened = f"{name}/widened" if transposed else name
                prologue.append(helper.make_node("Cast", [tensor.name], [widened], to=TensorProto.FLOAT))
                if transposed:
                    prologue.append(helper.make_node("Transpose", [widened], [name], perm=[1, 0]))
                break
    nodes = [*prologue, *graph.node]
    del graph.node[:]
    graph.node.extend(nodes)
    return model


def _digest(values: Array) -> bytes:
    """Of the values in FP16, which forgives the rounding in a folded batch norm."""
    with np.errstate(over="ignore"):
        return hashlib.sha256((np.ascontiguousarray(values, np.float16) + np.float16(0)).tobytes()).digest()


def _index(name: str, path: Path) -> Iterator[tuple[bytes, TensorProto]]:
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    for entry in json.loads(data[8:start]).values():
        if entry.get("dtype") in _TYPES:
            dtype, data_type = _TYPES[entry["dtype"]]
            begin, end = (start + offset for offset in entry["data_offsets"])
            pointer = TensorProto(data_type=data_type, data_location=TensorProto.EXTERNAL)
            for key, value in {"location": name, "offset": begin, "length": end - begin}.items():
                pointer.external_data.add(key=key, value=str(value))
            yield _digest(np.frombuffer(data[begin:end], dtype)), pointer
