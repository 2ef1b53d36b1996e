"""Small ONNX files with the contracts of YuNet and SFace, and images in which they find faces."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

MARKER_SIZE, FACE_SIDE = 32, 80
"""The detector reports a face of `FACE_SIDE` around each magenta cell of a `MARKER_SIZE` grid."""
_LANDMARKS = [(-17, -12), (17, -12), (0, 7), (-14, 27), (14, 27)]


def draw_portrait(markers=((96, 64),), size=(256, 192), seed=0):
    """Return a textured image with a face marker at each top-left corner in `markers`."""
    coarse = np.random.default_rng(seed).integers(60, 196, (24, 32, 3), dtype=np.uint8)
    image = Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)
    for left, top in markers:
        image.paste((240, 15, 240), (left, top, left + MARKER_SIZE, top + MARKER_SIZE))
    return image


def build_detector():
    nodes, constants, outputs = [], {}, []
    magenta_weight = np.array([0.1, -0.2, 0.1])
    for kind, width in ("cls", 1), ("obj", 1), ("bbox", 4), ("kps", 10):
        for stride in 8, 16, 32:
            name = f"{kind}_{stride}"
            weight = np.zeros((width, 3, stride, stride))
            bias = {
                "cls": [-35 if stride == MARKER_SIZE else -1000],
                "obj": [1],
                "bbox": [0.5, 0.5, *[np.log(FACE_SIDE / stride)] * 2],
                "kps": 0.5 + np.ravel(_LANDMARKS) / stride,
            }[kind]
            if kind == "cls":
                weight[0] = magenta_weight[:, None, None] / stride**2
            constants |= {f"{name}/w": weight, f"{name}/b": np.array(bias, float)}
            constants[f"{name}/shape"] = np.array([1, -1, width])
            nodes += [
                helper.make_node(
                    "Conv",
                    ["input", f"{name}/w", f"{name}/b"],
                    [f"{name}/nchw"],
                    strides=[stride] * 2,
                    kernel_shape=[stride] * 2,
                ),
                helper.make_node("Transpose", [f"{name}/nchw"], [f"{name}/t"], perm=[0, 2, 3, 1]),
                helper.make_node("Reshape", [f"{name}/t", f"{name}/shape"], [name]),
            ]
            outputs.append((name, [1, "cells", width]))
    return make_model(nodes, constants, [1, 3, "height", "width"], outputs)


def build_recognizer(seed=0, side=112, activation="PRelu"):
    """Return a random network of the operators that SFace uses."""
    random = np.random.default_rng(seed)
    cell_count = (side // 8) ** 2
    constants = {
        "offset": np.array([127.5]),
        "scale": np.array([1 / 128]),
        "w1": random.normal(0, 0.2, (8, 3, 5, 5)),
        "gamma": random.uniform(0.5, 1.5, 8),
        "beta": random.normal(0, 0.05, 8),
        "mean": random.normal(0, 0.05, 8),
        "variance": random.uniform(0.5, 1.5, 8),
        "slope": random.uniform(0.5, 0.9, (8, 1, 1)),
        "w2": random.normal(0, 0.3, (8, 1, 3, 3)),
        "w3": random.normal(0, 0.05, (32, 8 * cell_count)),
        "b3": random.normal(0, 0.05, 32),
    }
    node = helper.make_node
    nodes = [
        node("Sub", ["input", "offset"], ["a"]),
        node("Mul", ["a", "scale"], ["b"]),
        node("Conv", ["b", "w1"], ["c"], strides=[4, 4], pads=[2] * 4, kernel_shape=[5, 5]),
        node("BatchNormalization", ["c", "gamma", "beta", "mean", "variance"], ["d"], epsilon=1e-3),
        node(activation, ["d", "slope"] if activation == "PRelu" else ["d"], ["e"]),
        node("Conv", ["e", "w2"], ["f"], strides=[2, 2], pads=[0, 0, 1, 1], group=8),
        node("Dropout", ["f"], ["g"]),
        node("Flatten", ["g"], ["h"]),
        node("Gemm", ["h", "w3", "b3"], ["fc1"], transB=1),
    ]
    return make_model(nodes, constants, [1, 3, side, side], [("fc1", [1, 32])])


def make_model(nodes, constants, input_shape, outputs):
    initializers = [
        numpy_helper.from_array(value.astype("f4") if value.dtype.kind == "f" else value, name)
        for name, value in constants.items()
    ]
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, input_shape)],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in outputs],
        initializers,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 15)], ir_version=8)
