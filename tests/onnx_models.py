"""Small generated ONNX models, and ONNX Runtime as the judge of what was made of them."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


def value(name, shape, dtype=np.float32):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


class Builder:
    """`b.Relu(x)` adds a node and gives its output. Arrays among the inputs become constants."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.nodes = []
        self.constants = []

    def normal(self, *shape, scale=1.0):
        return (self.random.standard_normal(shape) * scale).astype(np.float32)

    def constant(self, array, name=None):
        name = name or f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def __getattr__(self, op):
        def add(*inputs, name=None, **attributes):
            name = name or f"{op}{len(self.nodes)}"
            names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
            self.nodes.append(helper.make_node(op, names, [name], name, **attributes))
            return name

        return add

    def conv(self, x, inputs, outputs, size=3, group=1, **attributes):
        fan = inputs // group * size * size
        weights = self.normal(outputs, inputs // group, size, size, scale=fan**-0.5)
        if "auto_pad" not in attributes:
            attributes.setdefault("pads", [size // 2] * 4)
        return self.Conv(x, weights, self.normal(outputs, scale=0.1), group=group, **attributes)

    def linear(self, x, inputs, outputs, name=None):
        product = self.MatMul(x, self.normal(inputs, outputs, scale=inputs**-0.5))
        return self.Add(product, self.normal(outputs, scale=0.1), name=name)

    def graph(self, inputs, outputs):
        return helper.make_graph(self.nodes, "test", inputs, outputs, self.constants)

    def save(self, path, inputs, outputs, opset=17, ir_version=8, functions=(), **options):
        domains = [helper.make_opsetid(function.domain, 1) for function in functions]
        model = helper.make_model(
            self.graph(inputs, outputs),
            opset_imports=[helper.make_opsetid("", opset), *domains],
            ir_version=ir_version,
            functions=functions,
        )
        helper.set_model_props(model, {"labels": "cat,dog"})
        onnx.save(model, path, **options)
        return path


def residual_network(path, **options):
    b = Builder()
    x = b.conv("image", 3, 16, auto_pad="SAME_UPPER", strides=[2, 2])
    statistics = [b.normal(16) * 0.2 + shift for shift in (1, 0, 0, 1)]
    x = b.MaxPool(b.Relu(b.BatchNormalization(x, *statistics)), kernel_shape=[2, 2])
    y = b.Clip(b.conv(x, 16, 16, group=16), np.float32(0), np.float32(6))
    x = b.Relu(b.Add(b.conv(y, 16, 16, dilations=[2, 2], pads=[2] * 4), x))
    x = b.Concat(b.conv(x, 16, 16, 1), b.conv(x, 16, 16, group=2), axis=1)
    x = b.conv(b.Mul(x, b.Sigmoid(x)), 32, 64)
    x = b.Flatten(b.GlobalAveragePool(b.Relu(x)))
    b.Gemm(x, b.normal(10, 64), b.normal(1, 10), transB=1, alpha=0.5, beta=2.0, name="logits")
    inputs = [value("image", ["batch", 3, "height", "width"])]
    return b.save(path, inputs, [value("logits", ["batch", 10])], **options)


def images(count, seed=1, side=16):
    """Neighbouring pixels are alike, as in photographs."""
    noise = np.random.default_rng(seed).standard_normal((count, 3, side, side))
    return (noise.cumsum(2).cumsum(3) / side).astype(np.float32)


def text_encoder(path, outlier=1.0):
    b = Builder()
    x = b.Gather(b.normal(200, 64), "ids")
    gains = np.ones(64, np.float32)
    gains[5] = outlier
    weights = b.normal(96, 64, scale=0.1) / gains
    y = b.MatMul(b.LayerNormalization(x, gains), b.Transpose(weights), name="up")
    y = b.linear(b.Tanh(b.Add(y, b.normal(96, scale=0.1))), 96, 64)
    b.Mul(y, b.Unsqueeze(b.Cast("mask", to=1), np.array([2])), name="states")
    inputs = [value(name, ["batch", "tokens"], np.int64) for name in ("ids", "mask")]
    return b.save(path, inputs, [value("states", ["batch", "tokens", 64])])


def tokens(count, length=12, seed=1):
    ids = np.random.default_rng(seed).integers(200, size=(count, length))
    return {"ids": ids, "mask": np.ones_like(ids)}


def session(path, optimize=True, save_to=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if save_to:
        options.optimized_model_filepath = str(save_to)
    return onnxruntime.InferenceSession(path, options)


def run(path, feeds, **options):
    return session(path, **options).run(None, feeds)[0]


def relative_error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def error(original, quantized, feeds):
    """Of the first output, once the checker has passed the model and its interface is the same."""
    onnx.checker.check_model(quantized, full_check=True)
    before, after = (onnx.load(path, load_external_data=False) for path in (original, quantized))
    constants = {tensor.name for tensor in before.graph.initializer}
    assert list(after.graph.input) == [x for x in before.graph.input if x.name not in constants]
    assert [x.name for x in after.graph.output] == [x.name for x in before.graph.output]
    assert after.metadata_props == before.metadata_props
    return relative_error(run(quantized, feeds), run(original, feeds))


def kernels(path):
    """The operators that ONNX Runtime really runs."""
    optimized = path.with_name("optimized.onnx")
    session(path, save_to=optimized)
    return Counter(node.op_type for node in onnx.load(optimized).graph.node)


def constants(path):
    return {x.name: numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer}
