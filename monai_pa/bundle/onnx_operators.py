"""ONNX implementations of the custom operators in ``onnx_export``. Importing this module needs the onnx extra."""

from typing import Any

from onnxscript import FLOAT, opset18, script

op: Any = opset18  # its annotations omit the literals and operators that @script accepts
OPSET_VERSION = op.version


@script()
def compute_running_minimum(values: FLOAT) -> FLOAT:
    """Run a Hillis-Steele scan along axis 1: the offset doubles at each iteration."""
    length = op.Gather(op.Shape(values), 1)
    offset = op.Constant(value_int=1)
    indices = op.Range(0, length, 1)
    minimum = op.Identity(values)
    is_incomplete = offset < length
    while is_incomplete:
        minimum = op.Min(minimum, op.Gather(minimum, op.Max(indices - offset, 0), axis=1))
        offset = offset * 2
        is_incomplete = offset < length
    return minimum


@script()
def label_components(mask: FLOAT) -> FLOAT:
    """Label each component with the ordinal of its last pixel, which propagates by one pixel per iteration."""
    foreground = op.Unsqueeze(mask, [0, 1])
    labels = foreground * op.Reshape(op.CumSum(op.Reshape(mask, [-1]), 0), op.Shape(foreground))
    has_changed = op.ReduceMax(labels, keepdims=0) > 0
    while has_changed:
        dilated = op.MaxPool(labels, kernel_shape=[3, 3], pads=[1, 1, 1, 1])
        propagated = foreground * dilated
        has_changed = op.ReduceMax(propagated - labels, keepdims=0) > 0
        labels = op.Identity(propagated)
    return op.Squeeze(labels, [0, 1])
