"""Files that claim more than they hold or pass a limit, each with words of its refusal."""

import io
import json
import os
import struct
import zipfile

import numpy as np
import onnx
from onnx import helper
from onnx_models import value


def text(data):
    return struct.pack("<Q", len(data)) + data


def gguf(tensors, keys, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest


def gguf_tensor(*sizes):
    return text(b"t") + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, 0, 0)


def safetensors(header):
    return text(header if isinstance(header, bytes) else json.dumps(header).encode())


def npy(*shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_2_0(
        file, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return file.getvalue()


def npz_that_claims(size):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.npy", npy(size // 4) + bytes(1000))
        archive.filelist[0].file_size = len(npy(size // 4)) + size
    return file.getvalue()


def onnx_model(nodes=(), constants=(), functions=()):
    graph = helper.make_graph(nodes, "g", [value("x", [1])], [value("y", [1])], constants)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("own", 1)]
    return helper.make_model(graph, opset_imports=opsets, functions=functions).SerializeToString()


def external_tensor(name, length, location="weights.data"):
    tensor = onnx.TensorProto(name=name, data_type=onnx.TensorProto.FLOAT, dims=[length // 4])
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    return tensor


def append_table(path, name, shape, ending):
    """Adds bytes to an ONNX file as a constant: zeros that take no disk, and then `ending`.

    Protobuf merges a second `graph` field into the first.
    """

    def field_start(number, size):
        digits = [size >> shift & 127 | 128 for shift in range(0, size.bit_length(), 7)]
        return bytes([number << 3 | 2, *digits[:-1], digits[-1] & 127])

    size = int(np.prod(shape))
    start = onnx.TensorProto(name=name, dims=shape, data_type=onnx.TensorProto.UINT8)
    start = start.SerializeToString() + field_start(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, size)
    for number in (onnx.GraphProto.INITIALIZER_FIELD_NUMBER, onnx.ModelProto.GRAPH_FIELD_NUMBER):
        start = field_start(number, len(start) + size) + start
    with path.open("r+b") as file:
        file.seek(0, os.SEEK_END)
        file.write(start)
        file.seek(size - len(ending), os.SEEK_CUR)
        file.write(ending)


def calls_within_calls(depth, calls, last="Relu"):
    def call(level):
        return helper.make_node(f"F{level}" if level < depth else last, ["x"], ["y"], domain="own")

    functions = [
        helper.make_function("own", f"F{i}", ["x"], ["y"], [call(i + 1)] * calls, [])
        for i in range(depth)
    ]
    return onnx_model([call(0)], functions=functions)


def empty_nodes(count):
    graph = onnx.ModelProto(doc_string="\n\0" * count).SerializeToString()
    return onnx_model() + b"\x3a" + graph[1:]


def many_entries(count):
    entry = b'"%d":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
    return safetensors(b"{" + b",".join(entry % i for i in range(count)) + b"}")


GB = 10**9
F32 = {"dtype": "F32", "data_offsets": [0, 4]}
# The file's name: how to make its first bytes, its size if zeros follow, and the words.
CASES = {
    "tensors.gguf": (lambda: gguf(2**40, 0), 0, "limit"),
    "keys.gguf": (lambda: gguf(0, 2**40), 0, "limit"),
    "string.gguf": (
        lambda: gguf(0, 1, text(b"k") + struct.pack("<IQ", 8, 3 * GB)),
        4 * GB,
        "limit",
    ),
    "strings.gguf": (
        lambda: gguf(0, 1, text(b"k") + struct.pack("<IIQ", 9, 8, GB // 4)),
        4 * GB,
        "limit",
    ),
    "rank.gguf": (lambda: gguf(1, 0, gguf_tensor(*[1] * 5)), 100, "dimensions"),
    "data.gguf": (lambda: gguf(1, 0, gguf_tensor(2**20, 2**20)), GB, "cut short"),
    "header.safetensors": (lambda: struct.pack("<Q", 3 * GB) + b"{", 4 * GB, "limit"),
    "nesting.safetensors": (lambda: safetensors(b'{"a":' + b"[" * 50_000_000), 0, "limit"),
    "values.safetensors": (
        lambda: safetensors(b'{"a":[' + b"0," * 45_000_000 + b"0]}"),
        0,
        "limit",
    ),
    "tensors.safetensors": (lambda: many_entries(500_001), 0, "limit"),
    "rank.safetensors": (
        lambda: safetensors({"a": F32 | {"shape": [1] * 33}}) + bytes(4),
        0,
        "limit",
    ),
    "name.safetensors": (
        lambda: safetensors({"a" * 2000: F32 | {"shape": []}}) + bytes(4),
        0,
        "limit",
    ),
    "header.npy": (lambda: b"\x93NUMPY\2\0" + struct.pack("<I", 3 * GB), 4 * GB, "limit"),
    "data.npy": (lambda: npy(2**20, 2**20), GB, "cut short"),
    "expansion.npz": (lambda: npz_that_claims(3 * GB), 0, "a.npy"),
    "size.onnx": (onnx_model, 3 * GB, "limit"),
    "fields.onnx": (lambda: empty_nodes(40_000_000), 0, "limit"),
    "inlining.onnx": (lambda: calls_within_calls(40, 2), 0, "functions inlined"),
    "recursion.onnx": (lambda: calls_within_calls(2, 1, last="F0"), 0, "levels of functions"),
    "data.onnx": (
        lambda: onnx_model(
            constants=[external_tensor(n, size) for n, size in (("a", 2 * GB), ("b", 3 * GB))]
        ),
        0,
        "weights.data is cut short",
    ),
    "reuse.onnx": (
        lambda: onnx_model(constants=[external_tensor(f"t{i}", 2 * GB) for i in range(99)]),
        0,
        "times the bytes",
    ),
}


def write_case(folder, name):
    """Gives the file's path. Its zeros take no room on disk."""
    make, size, _ = CASES[name]
    (folder / "weights.data").touch()
    os.truncate(folder / "weights.data", 2 * GB)
    path = folder / name
    path.write_bytes(make())
    os.truncate(path, max(size, path.stat().st_size))
    return path
