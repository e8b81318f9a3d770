"""The inference graph: uint8 images to logits, with weights as arguments and no Python inside."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import flatbuffers
import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo
from jaxlib.mlir.passmanager import PassManager
from jaxtyping import Array, Float, UInt8

from imgcls_jax.data.batch import rescale
from imgcls_jax.errors import UserError
from imgcls_jax.layers import mode
from imgcls_jax.runtime import compiling

STABLEHLO_VERSION = "1.13.0"  # every jax from 0.10 on reads this one
PLATFORMS = ("cpu", "cuda", "rocm", "tpu")

Forward = Callable[[dict[str, Any], UInt8[Any, "n h w c"]], Float[Array, "n classes"]]


@dataclasses.dataclass(frozen=True)
class Graph:
    """A StableHLO module, and how to call it. Its first argument is the platform's place."""

    module: bytes
    arguments: tuple[int, ...]  # which of the weights' leaves, and then the images, it takes
    platforms: tuple[str, ...]
    calling_convention: int  # the version of jax.export's
    wrapper: bytes = dataclasses.field(default=b"", compare=False)  # for `jax.export.deserialize`

    def describe(self) -> dict[str, Any]:
        return {
            "sha256": hashlib.sha256(self.module).hexdigest(),
            "arguments": list(self.arguments),
            "platforms": list(self.platforms),
            "calling_convention": self.calling_convention,
        }

    def shapes(self) -> tuple[list[list[int]], list[int]]:
        """Of its arguments and of its logits. The batch's size is negative."""
        with make_ir_context() as context:
            module = stablehlo.deserialize_portable_artifact(context, self.module)
            main: Any = ir.SymbolTable(module.operation)["main"]
            return [list(x.shape) for x in main.type.inputs[1:]], list(main.type.results[0].shape)


def export_graph(
    model: nn.Module,
    variables: dict[str, Any],
    image_shape: tuple[int, ...],
    pixel_range: tuple[float, float],
) -> Graph:
    """The graph takes only the weights that the logits depend on, and not a training-only head."""
    leaves, tree = jax.tree.flatten(variables)

    def classify(some: dict[int, Array], image: Array) -> Array:
        weights = [some[i] if i in some else jnp.zeros_like(x) for i, x in enumerate(leaves)]
        pixels = rescale(image[None] / 255, pixel_range)
        logits: Any = model.apply(jax.tree.unflatten(tree, weights), pixels, train=False)
        return logits[0].astype(jnp.float32)

    image = jax.ShapeDtypeStruct(image_shape, jnp.uint8)
    try:
        with mode.portable(), without_debugging():
            # JAX drops unused arguments only where no shape is symbolic.
            kept = _export(classify, dict(enumerate(leaves)), image).module_kept_var_idx
            used = {i: leaves[i] for i in kept if i < len(leaves)}
            # Mapped over single images, so that no prediction can depend on the rest of its batch,
            # and the model never meets a symbolic batch size.
            forward = jax.vmap(classify, in_axes=(None, 0))
            exported = export_portably(forward, used, _any_number_of(image_shape))
    except flax.errors.InvalidRngError as error:
        raise UserError(
            "The model draws random numbers when train is False. "
            "Give Dropout deterministic=not train."
        ) from error
    module, convention = exported.mlir_module_serialized, exported.calling_convention_version
    arguments = tuple((*used, len(leaves))[i] for i in exported.module_kept_var_idx)
    graph = Graph(module, arguments, PLATFORMS, convention)
    wrapper = _wrap(graph, variables, image_shape).serialize()
    return dataclasses.replace(graph, wrapper=bytes(wrapper))


def _any_number_of(image_shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), *image_shape), jnp.uint8)


def _export(
    function: Callable[..., Array], *arguments: Any, platforms: Any = None, **options: Any
) -> jax.export.Exported:
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), arguments)
    with jax.disable_jit(False):
        return jax.export.export(jax.jit(function, **options), platforms=platforms)(*shapes)


def export_portably(function: Callable[..., Array], *arguments: Any) -> jax.export.Exported:
    """For every platform and every supported jax, from the arguments' shapes alone."""
    # "highest" keeps a GPU from rounding to TensorFloat-32, and so agreeing less with a CPU.
    with jax.default_matmul_precision("highest"):
        exported = _export(function, *arguments, platforms=PLATFORMS)
    with make_ir_context():  # debug information would name the author's files and folders
        module = ir.Module.parse(whole := exported.mlir_module()).operation
        if '"chlo.scan"' in whole:  # a cumsum, in a form that the pinned version does not have
            stablehlo.register_stablehlo_passes()
            spelled_out = "builtin.module(func.func(stablehlo-legalize-composite-to-call))"
            PassManager.parse(spelled_out).run(module)
        text = module.get_asm(enable_debug_info=False)
    pinned = stablehlo.serialize_portable_artifact_str(str(text), STABLEHLO_VERSION)
    return dataclasses.replace(exported, mlir_module_serialized=pinned)


@contextmanager
def without_debugging() -> Iterator[None]:
    """Trace as if the model had no `jax.debug` calls.

    A stored graph cannot call back into Python, and a debugging line should not prevent a run. JAX
    has no switch for this, so its three functions are replaced until the block ends.
    """
    originals = {name: getattr(jax.debug, name) for name in ("print", "callback", "breakpoint")}
    vars(jax.debug).update(dict.fromkeys(originals, lambda *args, **options: None))
    try:
        yield
    finally:
        vars(jax.debug).update(originals)


def load_graph(graph: Graph) -> Forward:
    def forward(variables: dict[str, Any], images: Array) -> Array:
        return _wrap(graph, variables, images.shape[1:]).call(variables, images)

    return jax.disable_jit(False)(compiling.jit(forward))  # a stored graph has no eager form


def _wrap(graph: Graph, variables: Any, image_shape: tuple[int, ...]) -> jax.export.Exported:
    """JAX reads its own wrapper for only six months, so this makes a fresh one for the module."""
    sides, batch = graph.shapes()[1], _any_number_of(image_shape)

    def stand_in(variables: dict[str, Any], images: Array) -> Array:
        return jnp.zeros([images.shape[0] if side < 0 else side for side in sides], jnp.float32)

    return dataclasses.replace(
        _export(stand_in, variables, batch, platforms=graph.platforms, keep_unused=True),
        mlir_module_serialized=graph.module,
        module_kept_var_idx=graph.arguments,
        calling_convention_version=graph.calling_convention,
    )


def unwrap(wrapper: bytes) -> Graph:
    """Formats 1 and 2 have only the flatbuffer that jax 0.10 to 0.12 write. These are its slots."""
    numbers = flatbuffers.number_types
    table = flatbuffers.table.Table(wrapper, int.from_bytes(wrapper[:4], "little"))
    module = table.GetVectorAsNumpy(numbers.Uint8Flags, table.Offset(30)).tobytes()
    kept = table.GetVectorAsNumpy(numbers.Uint16Flags, table.Offset(34)).tolist()
    return Graph(module, tuple(kept), PLATFORMS, table.GetSlot(32, 0, numbers.Uint16Flags))
