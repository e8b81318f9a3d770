"""XLA's options for a CPU, and the barriers that make them safe.

In float32, oneDNN's convolutions and products are faster than those of XLA's default library. But
XLA then joins a product and the operations after it into one kernel, and gets some of those wrong:
the gradient of SiLU, or a bias along another axis. So a barrier follows every product. They are put
into the lowered module, which also has the products that no jaxpr shows, such as a stored graph's.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from imgcls_jax.options import Precision
from imgcls_jax.runtime import devices

PRODUCTS = ("stablehlo.convolution", "stablehlo.dot", "stablehlo.dot_general", "chlo.ragged_dot")
ONEDNN = {
    "xla_cpu_experimental_onednn_custom_call": True,
    # The default library gets only reductions, which leaves the products to oneDNN.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE",
    "xla_disable_hlo_passes": "onednn-ops-rewriter",  # which guesses at softmax and LayerNorm
}
_edits = ContextVar("edits", default=True)


def jit(function: Callable[..., Any], precision: Precision = "float32", **options: Any) -> Any:
    """`jax.jit`, with the options that suit the target. They count only on the outermost call."""
    flags: dict[str, Any] = (
        {"xla_cpu_prefer_vector_width": 512} if devices.cpu_has("avx512f") else {}
    )
    has_onednn = devices.cpu_has("avx2") and not devices.target().accelerator
    if has_onednn and devices.resolve_precision(precision) == "float32":
        function, flags = _with_barriers(function), flags | ONEDNN
    return jax.jit(function, compiler_options=flags, **options)


@contextmanager
def unedited() -> Iterator[None]:
    """Lower programs without the edits for this machine, so that all machines get the same text."""
    token = _edits.set(False)
    try:
        yield
    finally:
        _edits.reset(token)


def _with_barriers(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        (first, *others), tree = jax.tree.flatten(function(*arguments))
        return jax.tree.unflatten(tree, [_last_operation.bind(first), *others])

    call.__name__ = getattr(function, "func", function).__name__  # as logs and profiles show it
    return call


def _lower_last_operation(context: Any, value: ir.Value) -> list[ir.Value]:
    """It computes nothing. But all the others have been lowered by now, so it can edit them."""
    if not _edits.get():
        return [value]
    module = context.module_context.module.operation
    module.walk(_add_barrier)
    # oneDNN's scratch memory is sized for the threads of the process that compiles, and one with
    # more would abort. JAX's cache does not know that, but its key does cover this attribute.
    threads = len(os.sched_getaffinity(0)), os.environ.get("PJRT_NPROC"), os.environ.get("NPROC")
    module.attributes["imgcls.threads"] = ir.StringAttr.get(str(threads))
    return [value]


def _add_barrier(operation: Any) -> ir.WalkResult:
    if operation.name in PRODUCTS:
        users = [use.owner.operation for use in operation.result.uses]
        # A dense layer's gradient is a product and a transpose, which XLA makes into one product.
        if [x.name for x in users] == ["stablehlo.transpose"] and operation.result.type.rank == 2:
            (operation,) = users
        with ir.InsertionPoint.after(operation), operation.location:
            barrier = stablehlo.OptimizationBarrierOp([operation.result])
        operation.result.replace_all_uses_except(barrier.results[0], barrier.operation)
    return ir.WalkResult.ADVANCE


_last_operation = Primitive("last_operation")
_last_operation.def_impl(lambda value: value)
_last_operation.def_abstract_eval(lambda value: value)
mlir.register_lowering(_last_operation, _lower_last_operation, cacheable=False)
