"""Run a convolutional ONNX graph with torch operators, so that it has an input gradient."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx
import torch
import torch.nn.functional as F
from onnx import numpy_helper
from torch import Tensor

Attributes = Mapping[str, Any]


class OnnxNetwork:
    """A graph with one input and one output. It accepts any batch size."""

    def __init__(self, content: bytes, device: torch.device) -> None:
        """Parse the ONNX file `content`. Raise `ValueError` for an unsupported operator."""
        graph = onnx.load_from_string(content).graph
        self._constants = {item.name: _to_tensor(item, device) for item in graph.initializer}
        self._nodes = []
        for node in graph.node:
            attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
            if node.op_type == "Constant":
                self._constants[node.output[0]] = _to_tensor(attributes["value"], device)
            elif node.op_type in _OPERATORS:
                operator = _OPERATORS[node.op_type]
                self._nodes.append((operator, attributes, list(node.input), node.output[0]))
            else:
                raise ValueError(
                    f"its operator {node.op_type} is not supported. The supported operators are "
                    f"{', '.join(_OPERATORS)}"
                )
        inputs = [item for item in graph.input if item.name not in self._constants]
        if len(inputs) != 1 or len(graph.output) != 1:
            raise ValueError(
                f"expected 1 input and 1 output, got {len(inputs)} and {len(graph.output)}"
            )
        self._input_name, self._output_name = inputs[0].name, graph.output[0].name
        self.input_shape = [dim.dim_value for dim in inputs[0].type.tensor_type.shape.dim]
        self._last_use = {name: i for i, node in enumerate(self._nodes) for name in node[2]}

    def __call__(self, batch: Tensor) -> Tensor:
        """Return the graph's output for the NCHW tensor `batch`."""
        batch = batch.contiguous(memory_format=torch.channels_last)
        values = self._constants | {self._input_name: batch}
        for index, (operator, attributes, input_names, output_name) in enumerate(self._nodes):
            inputs = [values[name] if name else None for name in input_names]
            for name in input_names:
                if self._last_use[name] == index:
                    values.pop(name, None)
            values[output_name] = operator(attributes, *inputs)
        return values[self._output_name]


def _to_tensor(proto: onnx.TensorProto, device: torch.device) -> Tensor:
    """Integer tensors are shapes and indices, which stay on the CPU."""
    tensor = torch.tensor(numpy_helper.to_array(proto))
    return tensor.to(device, torch.float32) if tensor.is_floating_point() else tensor


def _convolve(attributes: Attributes, x: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    top, left, bottom, right = attributes.get("pads", [0] * 4)
    if (top, left) != (bottom, right):
        x, top, left = F.pad(x, (left, right, top, bottom)), 0, 0
    stride, dilation = attributes.get("strides", 1), attributes.get("dilations", 1)
    return F.conv2d(x, weight, bias, stride, (top, left), dilation, attributes.get("group", 1))


def _normalize_batch(
    attributes: Attributes, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor
) -> Tensor:
    return F.batch_norm(x, mean, variance, scale, bias, eps=attributes.get("epsilon", 1e-5))


def _multiply_matrices(attributes: Attributes, a: Tensor, b: Tensor, c: Any = 0.0) -> Tensor:
    product = a @ (b.T if attributes.get("transB") else b)
    result: Tensor = attributes.get("alpha", 1.0) * product + attributes.get("beta", 1.0) * c
    return result


def _slice(
    _: Attributes, x: Tensor, starts: Tensor, ends: Tensor, axes: Any = None, steps: Any = None
) -> Tensor:
    slices = [slice(None)] * x.ndim
    for index, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        axis = index if axes is None else int(axes[index])
        slices[axis] = slice(start, end, None if steps is None else int(steps[index]))
    return x[tuple(slices)]


def _reshape(_: Attributes, x: Tensor, shape: Tensor) -> Tensor:
    """The first axis is the batch, which exporters record as 1."""
    sizes = [size or x.shape[axis] for axis, size in enumerate(shape.tolist())]
    return x.reshape(len(x), *sizes[1:])


def _apply_prelu(_: Attributes, x: Tensor, slope: Tensor) -> Tensor:
    return F.prelu(x, slope.flatten())


_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Add": lambda _, a, b: a + b,
    "BatchNormalization": _normalize_batch,
    "Conv": _convolve,
    "Div": lambda _, a, b: a / b,
    "Dropout": lambda _, x, *options: x,
    "Flatten": lambda _, x: x.flatten(1),
    "Gemm": _multiply_matrices,
    "GlobalAveragePool": lambda _, x: x.mean((2, 3), keepdim=True),
    "Identity": lambda _, x: x,
    "MatMul": lambda _, a, b: a @ b,
    "Mul": lambda _, a, b: a * b,
    "PRelu": _apply_prelu,
    "Relu": lambda _, x: x.relu(),
    "Reshape": _reshape,
    "Sigmoid": lambda _, x: x.sigmoid(),
    "Slice": _slice,
    "Sub": lambda _, a, b: a - b,
}
