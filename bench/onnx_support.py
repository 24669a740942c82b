"""The ONNX benchmark's models and samples, and ONNX Runtime's own quantizer as the rival."""

import contextlib
import gzip
import itertools
import logging
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.support import Options, cached

Arrays = dict[str, NDArray[Any]]
CALIBRATION_SAMPLES = 32
# No photograph is in both lists.
CALIBRATION_PHOTOS = ("astronaut.png", "coffee.png", "rocket.jpg", "ihc.png", "brick.png")
UNSEEN_PHOTOS = ("chelsea.png", "motorcycle_left.png", "camera.png", "coins.png")
TOKENS = 64


@dataclass(frozen=True)
class Case:
    name: str
    model: Path
    # Both take a count. What `unseen` gives shares nothing with what `seen` gives.
    seen: Callable[[int], Arrays]
    unseen: Callable[[int], Arrays]
    unseen_count: int
    labels: NDArray[Any] | None = None

    def samples(self, count: int = CALIBRATION_SAMPLES) -> Path:
        arrays: Any = self.seen(count)
        return cached(f"{self.name}-{count}.npz", lambda path: np.savez(path, **arrays))


def one_by_one(arrays: Arrays) -> Iterator[Arrays]:
    for i in range(len(next(iter(arrays.values())))):
        yield {name: array[i : i + 1] for name, array in arrays.items()}


def download(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, name))


def digits(options: Options) -> tuple[NDArray[Any], NDArray[Any]]:
    """MNIST's test images, [10000, 1, 28, 28], and their labels."""

    def read(name: str, header: int) -> NDArray[Any]:
        data = gzip.decompress(options.data_file(f"mnist/{name}").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header)

    images = (read("t10k-images-idx3-ubyte.gz", 16) / np.float32(255)).reshape(-1, 1, 28, 28)
    return images, read("t10k-labels-idx1-ubyte.gz", 8)


def mnist(options: Options) -> Case:
    images, labels = digits(options)
    return Case(
        "mnist",
        options.data_file("mnist/mnist.onnx"),
        lambda count: {"Input3": images[:count]},
        lambda count: {"Input3": images[-count:]},
        9000,
        labels[-9000:],
    )


def crops(photos: tuple[str, ...], count: int) -> Arrays:
    import skimage.data
    from PIL import Image

    random = np.random.default_rng(0)
    images = [Image.open(Path(skimage.data.data_dir) / name).convert("RGB") for name in photos]
    pixels = []
    for image in itertools.islice(itertools.cycle(images), count):
        side = int(min(image.size) * random.uniform(0.4, 1))
        x, y = (int(random.integers(size - side + 1)) for size in image.size)
        pixels.append(np.asarray(image.resize((224, 224), box=(x, y, x + side, y + side))))
    scaled = (np.stack(pixels) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return {"image": np.ascontiguousarray(scaled.transpose(0, 3, 1, 2), np.float32)}


def export_resnet(name: str, path: Path) -> None:
    """timm's ResNet, as its tensors' names spell it out, with the batch norms left in."""
    import onnx
    from onnx import TensorProto, helper, numpy_helper
    from safetensors.numpy import load_file

    weights = load_file(download(f"timm/{name}.a1_in1k", "model.safetensors"))
    nodes: list[Any] = []

    def node(op: str, *inputs: str, **attributes: object) -> str:
        output = f"{op}_{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [output], output, **attributes))
        return output

    def conv(x: str, layer: str, norm: str, stride: int) -> str:
        pad = weights[f"{layer}.weight"].shape[-1] // 2
        x = node("Conv", x, f"{layer}.weight", strides=[stride] * 2, pads=[pad] * 4)
        parts = ("weight", "bias", "running_mean", "running_var")
        return node("BatchNormalization", x, *(f"{norm}.{part}" for part in parts))

    x = node("Relu", conv("image", "conv1", "bn1", 2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in sorted({key[:8] for key in weights if key.startswith("layer")}):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        depth = 3 if f"{block}.conv3.weight" in weights else 2
        y = x
        for i in range(1, depth + 1):
            y = conv(y, f"{block}.conv{i}", f"{block}.bn{i}", stride if i == depth - 1 else 1)
            y = node("Relu", y) if i < depth else y
        if f"{block}.downsample.0.weight" in weights:
            x = conv(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = node("Relu", node("Add", y, x))
    x = node("Flatten", node("GlobalAveragePool", x))
    x = node("Gemm", x, "fc.weight", "fc.bias", transB=1)
    graph = helper.make_graph(
        nodes,
        name,
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, 224, 224])],
        [helper.make_tensor_value_info(x, TensorProto.FLOAT, ["batch", 1000])],
        [numpy_helper.from_array(value, key) for key, value in weights.items() if value.ndim],
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


def resnet(name: str) -> Case:
    return Case(
        name,
        cached(f"{name}.onnx", lambda path: export_resnet(name, path)),
        lambda count: crops(CALIBRATION_PHOTOS, count),
        lambda count: crops(UNSEEN_PHOTOS, count),
        32,
    )


def minilm(options: Options) -> Case:
    from tokenizers import Tokenizer

    repository = "Xenova/all-MiniLM-L6-v2"
    tokenizer = Tokenizer.from_file(str(download(repository, "tokenizer.json")))
    tokenizer.no_padding()
    tokenizer.enable_truncation(TOKENS)

    # All of one length, which the rival's histograms need.
    def passages(name: str, count: int) -> Arrays:
        lines = options.data_file(f"text/{name}").read_text().splitlines()
        rows = [row.ids for row in tokenizer.encode_batch(lines) if len(row.ids) == TOKENS]
        ids = np.array(rows[:: len(rows) // count][:count], np.int64)
        return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}

    return Case(
        "minilm",
        download(repository, "onnx/model.onnx"),
        lambda count: passages("calibration.txt", count),
        lambda count: passages("evaluation.txt", count),
        64,
    )


def cases(options: Options) -> list[Case]:
    makers: dict[str, Callable[[], Case]] = {
        "mnist": lambda: mnist(options),
        "resnet18": lambda: resnet("resnet18"),
        "resnet50": lambda: resnet("resnet50"),
        "minilm": lambda: minilm(options),
    }
    return [make() for name, make in makers.items() if options.wants(name)]


class Reader:
    """Samples in the form that the rival takes."""

    def __init__(self, path: Path) -> None:
        self.samples = one_by_one(dict(np.load(path)))

    def get_next(self) -> Arrays | None:
        return next(self.samples, None)


def preprocessed(case: Case) -> Path:
    """After the rival's own preprocessing, and at an opset that has per-channel scales."""

    def make(path: Path) -> None:
        import onnx
        from onnxruntime.quantization.shape_inference import quant_pre_process

        model = onnx.load(case.model)
        if model.opset_import[0].version < 13:
            model = onnx.version_converter.convert_version(model, 13)
            constants = {tensor.name for tensor in model.graph.initializer}
            inputs = [value for value in model.graph.input if value.name not in constants]
            del model.graph.input[:]
            model.graph.input.extend(inputs)
            model.ir_version = 7
        onnx.save(model, path)
        quant_pre_process(path, path, auto_merge=True)
        # Its quantizer fails on a bias of shape [1, N].
        model = onnx.load(path)
        biases = {node.input[-1] for node in model.graph.node if node.op_type == "Gemm"}
        for tensor in model.graph.initializer:
            if tensor.name in biases:
                del tensor.dims[:-1]
        kept = [value for value in model.graph.value_info if value.name not in biases]
        del model.graph.value_info[:]
        model.graph.value_info.extend(kept)
        onnx.save(model, path)

    return cached(f"{case.name}-preprocessed.onnx", make)


def rival(case: Case, weights: str, ranges: str) -> Path:
    """`weights` is s8, s7 or u8, per channel. `ranges` is dynamic, or a method and its options."""

    def make(path: Path) -> None:
        from onnxruntime import quantization as q

        logging.disable(logging.WARNING)
        common = {
            "per_channel": True,
            "reduce_range": weights == "s7",
            "weight_type": q.QuantType.QUInt8 if weights == "u8" else q.QuantType.QInt8,
        }
        if ranges == "dynamic":
            q.quantize_dynamic(preprocessed(case), path, **common)
            return
        method, *rest = ranges.split("-")
        q.quantize_static(
            preprocessed(case),
            path,
            Reader(case.samples()),
            activation_type=q.QuantType.QUInt8,
            calibrate_method=q.CalibrationMethod[method],
            op_types_to_quantize=["MatMul", "Gemm", "Gather"] if "products" in rest else None,
            extra_options={
                "MatMulConstBOnly": True,
                "OpTypesToExcludeOutputQuantization": ["MatMul"] if "products" in rest else [],
            },
            **common,
        )

    def quietly(path: Path) -> None:
        with contextlib.redirect_stdout(None):
            make(path)

    return cached(f"{case.name}-rival-{weights}-{ranges}.onnx", quietly)


def rival_calibration(model: Path, samples: Path, scratch: Path) -> None:
    from onnxruntime.quantization import CalibrationMethod, create_calibrator

    calibrator = create_calibrator(
        model, augmented_model_path=scratch, calibrate_method=CalibrationMethod.Percentile
    )
    calibrator.collect_data(Reader(samples))
    calibrator.compute_data()


if __name__ == "__main__":
    rival_calibration(*map(Path, sys.argv[1:]))
