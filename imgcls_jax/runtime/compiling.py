"""XLA's options for a CPU, and the barriers that make them safe.

In float32, oneDNN's convolutions and products are faster than those of XLA's default library. But
XLA then joins a product and the operations after it into one kernel, and gets some of those wrong:
the gradient of SiLU, or a bias along another axis. So a barrier follows every product.
"""

from functools import partial
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var
from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from imgcls_jax.options import Precision
from imgcls_jax.runtime import devices
from imgcls_jax.runtime.rewriting import Function, as_call_of, rewritten

PRODUCTS = jax.lax.conv_general_dilated_p, jax.lax.dot_general_p
ONEDNN = {
    "xla_cpu_experimental_onednn_custom_call": True,
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE",  # it keeps only the sums
    "xla_disable_hlo_passes": "onednn-ops-rewriter",  # which guesses at softmax and LayerNorm
}


def jit(function: Function, precision: Precision = "float32", **options: Any) -> Any:
    """`jax.jit`, with the options that suit the target. They count only on the outermost call."""
    flags: dict[str, Any] = (
        {"xla_cpu_prefer_vector_width": 512} if devices.cpu_has("avx512f") else {}
    )
    if _takes_onednn() and devices.resolve_precision(precision) == "float32":
        function, flags = rewritten(partial(_add_barrier, {}), function), flags | ONEDNN
    return jax.jit(function, compiler_options=flags, **options)


def with_barriers(module: bytes, version: str) -> bytes:
    """A stored StableHLO module, made safe to call inside `jit`, which cannot see into it."""

    def add_barrier(operation: Any) -> ir.WalkResult:
        if operation.name in ("stablehlo.convolution", "stablehlo.dot_general"):
            with ir.InsertionPoint.after(operation), operation.location:
                barrier = stablehlo.OptimizationBarrierOp([operation.result])
            operation.result.replace_all_uses_except(barrier.results[0], barrier.operation)
        return ir.WalkResult.ADVANCE

    if not _takes_onednn():
        return module
    with make_ir_context() as context:
        parsed = stablehlo.deserialize_portable_artifact(context, module)
        parsed.operation.walk(add_barrier)
        return stablehlo.serialize_portable_artifact(parsed, version)


def _takes_onednn() -> bool:
    return devices.cpu_has("avx2") and not devices.target().accelerator


def _add_barrier(products: dict[Var, JaxprEqn], equation: JaxprEqn) -> JaxprEqn:
    """JAX writes a dense layer's gradient as a product and a transpose, which XLA turns into one
    product. So such a transpose takes its product afresh, with a barrier after the two."""
    if equation.primitive in PRODUCTS:
        product = products[equation.outvars[0]] = equation
    elif equation.primitive is jax.lax.transpose_p and equation.params["permutation"] == (1, 0):
        if not isinstance(operand := equation.invars[0], Var) or operand not in products:
            return equation
        product = products[operand]
    else:
        return equation

    def compute(*operands: jax.Array) -> jax.Array:
        result = product.primitive.bind(*operands, **product.params)
        return jax.lax.optimization_barrier(result if product is equation else result.T)

    return as_call_of(compute, equation.replace(invars=product.invars))
