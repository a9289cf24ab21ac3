"""Every private part of PyTorch that the exporter uses, so that a new release is a change in one place."""

from __future__ import annotations

import contextlib
import importlib
import logging
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._decomp
import torch._higher_order_ops.utils
import torch._refs
import torch._weights_only_unpickler
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _compiling_state_context
from torch._higher_order_ops.effects import with_effects, with_effects_dense
from torch._higher_order_ops.flex_attention import math_attention
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import (
    FakeTensor,
    UnsupportedOperatorException,
    unset_fake_temporarily,
)
from torch.autograd.function import _SingleLevelFunction as FunctionBase
from torch.export.dynamic_shapes import _DerivedDim as DerivedDim
from torch.export.dynamic_shapes import _DimHint as DimHint
from torch.fx.experimental.sym_node import wrap_node
from torch.nested._internal.nested_tensor import NestedTensor
from torch.nn.attention import flex_attention
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from exporter._support.attributes import replaced

from .symbols import (
    DATA_DEPENDENT_ERRORS,
    SYMBOLIC_NUMBER_FILES,
    WatchedShapeEnv,
    assume,
    custom_sizes_from_zero,
    depends_on_data,
    equals,
    expression_as_made,
    expression_of,
    has_real_functions,
    new_data_size,
    new_fake_mode,
    new_size_symbol,
    number_of,
    real_function,
    symbol_behind,
    without_asking_sizes,
)

NEWEST_TESTED = (2, 14)
# A recurrent layer lists its weights here, and lists them anew whenever a call finds other weights.
RECURRENT_WEIGHT_LISTS = ("_flat_weights", "_flat_weight_refs")
MODULE_CALL_CODE = torch.nn.Module._call_impl.__code__


def without_effect_tokens(target: Callable[..., Any]) -> Callable[..., Any]:
    """A graph's call target, with the wrapper that orders effects replaced by a plain call."""
    return with_effects_dense if target is with_effects else target


def is_transformed() -> bool:
    """Whether a transform of torch.func, or forward-mode differentiation, is active."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def weights_only_names() -> set[str]:
    """The classes and functions that `torch.load` accepts with `weights_only`, with those the user added."""
    unpickler = torch._weights_only_unpickler
    return {*unpickler._get_allowed_globals(), *unpickler._get_user_allowed_globals()}


def version_notice(version: str = torch.__version__) -> str | None:
    """Private parts change between releases, so a newer one than those tested is worth a line."""
    release = tuple(int(part) for part in version.split(".")[:2])
    newest = ".".join(map(str, NEWEST_TESTED))
    return f"torch {version} is newer than {newest}, the newest tested" if release > NEWEST_TESTED else None


if _notice := version_notice():
    logging.getLogger("exporter").warning("warning: %s", _notice)


def numpy_imitation() -> Any:
    """NumPy's interface on tensors."""
    return importlib.import_module("torch._numpy")


def is_imitated_array(value: object) -> bool:
    return type(value).__module__ == "torch._numpy._ndarray"


def is_functionalizing() -> bool:
    """In this thread, and outside `outside_the_trace`."""
    key = torch._C.DispatchKey.Functionalize
    is_included = torch._C._dispatch_tls_is_dispatch_key_included(key)
    return is_included and not torch._C._dispatch_tls_is_dispatch_key_excluded(key)


def lifted(constant: torch.Tensor) -> torch.Tensor:
    """In a trace, a real tensor as a constant of the graph and not as one of its inputs."""
    with torch._C.DisableTorchFunction():
        return torch.ops.aten.lift_fresh_copy.default(constant)


def apply_function(function: Any, *args: Any, **kwargs: Any) -> Any:
    """What `FunctionBase.apply` does for an autograd.Function."""
    return super(FunctionBase, function).apply(*args, **kwargs)


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


@contextlib.contextmanager
def running_a_script() -> Iterator[None]:
    """While exporting, PyTorch would call the Python behind a scripted method, and pass it `self` twice.

    The interpreter goes past the function modes, which would otherwise see the kernels' own calls.
    """
    with replaced(torch.compiler, "_is_exporting_flag", False), torch._C.DisableTorchFunction():
        yield


def mixing_devices(accelerator: str) -> contextlib.AbstractContextManager[None]:
    """Inside, a fake operator takes tensors of the CPU beside those of the accelerator."""
    return torch._functorch.config.patch(fake_tensor_prefer_device_type=accelerator)


def is_unsaved_buffer(module: torch.nn.Module | None, name: str) -> bool:
    return name in getattr(module, "_non_persistent_buffers_set", ())


def lacks_data(tensor: torch.Tensor) -> bool:
    """On the meta device, or fake."""
    return tensor.is_meta or isinstance(tensor, FakeTensor)


@contextlib.contextmanager
def tracing_context() -> Iterator[None]:
    """The switches under which a model runs as portable aten operators, with every mutation visible."""
    cached, mkldnn = torch.is_autocast_cache_enabled(), torch._C._get_mkldnn_enabled()
    torch.set_autocast_cache_enabled(False)
    torch._C._set_mkldnn_enabled(False)
    try:
        # Choosing between the convolution libraries would leave a guard on the batch size.
        with enable_python_dispatcher(), _compiling_state_context(), torch.backends.nnpack.flags(False):
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)
        torch._C._set_mkldnn_enabled(mkldnn)


@contextlib.contextmanager
def python_composites(kernels: dict[Any, Callable[..., Any] | None]) -> Iterator[None]:
    """Replaces the Python kernels that take operators apart before autograd sees them. None removes one."""
    keys = (torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.Autograd)
    before = {op: op.py_kernels for op in kernels}
    try:
        for op, kernel in kernels.items():
            op.py_kernels = {key: registered for key, registered in before[op].items() if key not in keys}
            if kernel:
                op.py_kernels.update(dict.fromkeys(keys if is_implicit_composite(op) else keys[1:], kernel))
            op._dispatch_cache.clear()
        yield
    finally:
        for op, original in before.items():
            op.py_kernels = original
            op._dispatch_cache.clear()


def call_autograd_kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs the operator as PyTorch does, without a kernel from `python_composites`."""
    with python_composites({op: None}):
        return op(*args, **kwargs)


@contextlib.contextmanager
def functionalization() -> Iterator[None]:
    torch._enable_functionalization(reapply_views=True)
    try:
        yield
    finally:
        torch._disable_functionalization()


@contextlib.contextmanager
def outside_the_trace() -> Iterator[None]:
    """Lets code that a trace calls make plain tensors, which nothing records."""
    functionalize = torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch._C._ExcludeDispatchKeyGuard(functionalize),
        torch.utils._python_dispatch._disable_current_modes(),
    ):
        yield


def to_functional(tensor: torch.Tensor) -> torch.Tensor:
    return torch._to_functional_tensor(tensor)


def from_functional(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's current value, with the updates made through its views."""
    if not torch._is_functional_tensor(tensor):
        return tensor
    torch._sync(tensor)
    return torch._from_functional_tensor(tensor)


def is_functional(tensor: torch.Tensor) -> bool:
    return torch._is_functional_tensor(tensor)


def share_storage(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Also for traced tensors, whose storages have no address."""
    return torch._C._is_alias_of(one, other)


def last_value(tensor: torch.Tensor) -> torch.Tensor:
    """A functional tensor's value, without the updates through its views that are still pending."""
    return torch._from_functional_tensor(tensor)


@contextlib.contextmanager
def uncompiled_control_flow() -> Iterator[None]:
    """`torch.cond` and its kin pass the user's own functions to their operators, without Dynamo."""
    helpers = torch._higher_order_ops.utils
    original = helpers._hop_compile_and_call
    helpers._hop_compile_and_call = lambda function, args, kwargs=None: function(*args, **(kwargs or {}))
    try:
        with replaced(flex_attention, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True):
            yield
    finally:
        helpers._hop_compile_and_call = original


def unfused_flex_attention(*args: Any, **kwargs: Any) -> Any:
    """The operator behind `flex_attention`, in plain PyTorch."""
    with torch.autocast("cpu", enabled=False):
        return math_attention(*args, **kwargs)


def has_script_attributes(container: object) -> bool:
    """Whether this is a scripted module's table of parameters or buffers, which TorchScript holds."""
    return isinstance(container, torch.jit._script.OrderedDictWrapper)


def autograd_number(node: Any) -> int:
    return node._sequence_nr()


def is_traced(tensor: torch.Tensor) -> bool:
    return (
        torch._is_functional_tensor(tensor)
        or (isinstance(tensor, FakeTensor) and isinstance(tensor.fake_mode.shape_env, WatchedShapeEnv))
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def latest_autograd_number() -> int:
    """Identifies the autograd node of the operator that is running forward."""
    return torch.autograd._get_sequence_nr() - 1


def running_autograd_number() -> int | None:
    """Identifies the autograd node that is running backward, if one is."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def version_of(tensor: torch.Tensor) -> int:
    """A count of the tensor's in-place updates."""
    return 0 if tensor.is_inference() else tensor._version


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether the tensor is one of autograd's ZeroTensors, which have no memory to read."""
    return tensor._is_zerotensor()


def with_real_zeros(args: Any) -> list[Any]:
    """Below a dispatch mode, a kernel would read the memory that a ZeroTensor does not have."""
    return [
        torch.zeros(arg.shape, dtype=arg.dtype)
        if isinstance(arg, torch.Tensor) and is_zero_tensor(arg)
        else arg
        for arg in args
    ]


def schema_of(op: Any) -> Any:
    return op._schema


def operator_of(op: Any) -> Any:
    """The operator behind the result of `torch.library.custom_op`. Anything else stays as it is."""
    return op._opoverload if isinstance(op, torch.library.CustomOpDef) else op


def library_decomposition(op: Any) -> Callable[..., Any] | None:
    """PyTorch's decomposition of the operator."""
    if op.namespace == "prims":
        return op.impl_aten
    if (known := torch._decomp.decomposition_table.get(op)) is not None:
        return known
    return op.decompose if op._can_decompose() else None


def is_implicit_composite(op: Any) -> bool:
    """Whether the operator has no kernel of its own, so that autograd would have taken it apart."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    name = op.name()
    return (
        torch._C._dispatch_has_kernel(name)
        and has_kernel(name, "CompositeImplicitAutograd")
        and not has_kernel(name, "CPU")
    )


def take_apart(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs the C++ kernel of an implicit composite, whatever Python kernel it has been given."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def set_arguments(node: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Skips the scan of `create_node`, which is slow and warns of symbolic numbers."""
    node._update_args_kwargs(args, kwargs)


def through_autograd(forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    """A torch.compile backend from two compilers, each from a functional aten graph to a function."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch._aot_autograd.utils import make_boxed_func
    from torch._functorch.partitioners import default_partition
    from torch.utils.checkpoint import CheckpointPolicy

    def boxed(compiler: Callable[..., Any]) -> Callable[..., Any]:
        return lambda module, _: make_boxed_func(torch.compiler.disable(compiler(module)))

    def partition(joint: Any, *args: Any, **kwargs: Any) -> Any:
        """Activation checkpointing keeps what was drawn, since two programs cannot draw the same numbers."""
        for node in joint.graph.nodes:
            source = node.args[0] if node.target is operator.getitem else node
            if "recompute" in node.meta and torch.Tag.nondeterministic_seeded in getattr(
                source.target, "tags", ()
            ):
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        return default_partition(joint, *args, **kwargs)

    return aot_autograd(fw_compiler=boxed(forward), bw_compiler=boxed(backward), partition_fn=partition)


_SPARSE_PARTS = torch.utils.weak.WeakTensorKeyDictionary()


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, bool]:
    """The coordinates, the values, and whether they are coalesced. Every trace gets the same two tensors."""
    with outside_the_trace():
        listed = tensor.to_sparse_coo()
        parts = listed._indices(), listed._values()
        known = _SPARSE_PARTS.get(tensor)
        if known is None or not all(map(torch.equal, known, parts)):
            known = _SPARSE_PARTS[tensor] = tuple(part.clone() for part in parts)
        return known[0], known[1], listed.is_coalesced()


def script_submodules(container: object) -> dict[str, Any] | None:
    """The modules in a scripted module's table of them, or None for anything else."""
    return container._python_modules if isinstance(container, torch.jit._script.OrderedModuleDict) else None


def quantization_operators() -> Any:
    """PT2E's operators, which exist only once their module is imported."""
    importlib.import_module("torch.ao.quantization.fx._decomposed")
    return torch.ops.quantized_decomposed


def script_class_name(value: Any) -> str:
    return str(value._type().name())
