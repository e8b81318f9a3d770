"""ONNX Runtime's part: optimising a file, quantising it, and running it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

from imgcls_jax.data.dataset import Images
from imgcls_jax.errors import UserError
from imgcls_jax.inference.batches import inference_batch_size, padded_batches


def save_optimised(model: onnx.ModelProto, path: Path) -> None:
    """Only with standard operations, so that the file suits every runtime and processor."""
    options = _options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    with explained():
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    optimised = onnx.load(path)
    del optimised.opset_import[:]  # it lists all of its own
    optimised.opset_import.extend(model.opset_import)
    onnx.save(optimised, path)


def open_session(path: Path) -> Any:
    return onnxruntime.InferenceSession(path, _options(), ["CPUExecutionProvider"])


def quantise(path: Path, images: Images, image_shape: tuple[int, ...]) -> None:
    """In place. The range of each activation is measured on `images`."""
    batches = padded_batches(images, inference_batch_size(image_shape, len(images)))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(({"images": batch} for batch in batches), None)

    # Around a LayerNorm, a few channels are far larger than the rest, and 8 bits cannot hold both.
    has_outliers = any(x.op_type == "LayerNormalization" for x in onnx.load(path).graph.node)
    with _without_advice():
        quantization.quantize_static(
            path,
            path,
            Reader(),
            op_types_to_quantize=["Conv", "MatMul", "Gemm"] if has_outliers else None,
            extra_options={"MatMulConstBOnly": True},
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            reduce_range=True,  # or sums overflow on x86 processors without VNNI
        )


@contextmanager
def explained() -> Iterator[None]:
    """Its exceptions have no base class of their own. Their message names the operation."""
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith("onnxruntime"):
            raise
        raise UserError(f"The model cannot be converted to ONNX: {str(error).strip()}") from error


def _options() -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised, and need not be printed too
    return options


@contextmanager
def _without_advice() -> Iterator[None]:
    """It tells the root logger to optimise the file first, which has been done."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
