"""Every private part of PyTorch that the exporter uses, so that a new release is a change in one place."""

from __future__ import annotations

import contextlib
import importlib
import logging
import math
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
import torch._decomp
import torch._higher_order_ops.utils
import torch._refs
import torch._weights_only_unpickler
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._export.utils import _compiling_state_context
from torch._higher_order_ops.effects import with_effects, with_effects_dense
from torch._higher_order_ops.flex_attention import math_attention
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
    unset_fake_temporarily,
)
from torch.autograd.function import _SingleLevelFunction as FunctionBase
from torch.export.dynamic_shapes import _DerivedDim as DerivedDim
from torch.export.dynamic_shapes import _DimHint as DimHint
from torch.fx.experimental import sym_node, symbolic_shapes
from torch.fx.experimental.sym_node import SymNode, wrap_node
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv
from torch.nn.attention import flex_attention
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy import functions
from torch.utils._sympy.symbol import SymT, symbol_is_type

from exporter._support.attributes import replaced

DATA_DEPENDENT_ERRORS = (
    GuardOnDataDependentSymNode,
    DataDependentOutputException,
    DynamicOutputShapeException,
)
NEWEST_TESTED = (2, 14)
MOST_CACHED_CALLS = 10_000  # About 25 MB.
# A recurrent layer lists its weights here, and lists them anew whenever a call finds other weights.
RECURRENT_WEIGHT_LISTS = ("_flat_weights", "_flat_weight_refs")
SYMBOLIC_NUMBER_FILES = (torch.__file__, sym_node.__file__, __file__)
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


class WatchedShapeEnv(ShapeEnv):
    """Tells its listeners what tracing finds out about symbols, and asks them what it cannot find out."""

    # A symbol equals something else.
    on_replacement: Callable[[Any, Any], None] | None = None
    # A number's value was asked for, and has become a guard.
    on_guard: Callable[[Any], None] | None = None
    # A number's value was asked for, and depends on data. The listener may give a value.
    on_unknown: Callable[[Any], Any] | None = None
    # A condition is taken to hold, as by `torch._check`.
    on_assumption: Callable[[Any], None] | None = None
    # If set, collects the conditions that PyTorch has a general way for, in place of guarding on them.
    omitted_guards: dict[Any, None] | None = None

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
        general = kwargs.get("fallback_value")
        if self.omitted_guards is not None and general is not None and sym_node.hint == general:
            self.omitted_guards[sym_node.expr] = None
            return sympy.sympify(general)
        guards = len(self.guards)
        try:
            result = super().evaluate_sym_node(sym_node, *args, **kwargs)
        except GuardOnDataDependentSymNode as error:
            failure = error
        else:
            if self.on_guard and len(self.guards) > guards:
                self.on_guard(sym_node)
            return result
        if self.on_unknown is None or (result := self.on_unknown(sym_node)) is None:
            raise failure
        return result

    def guard_or_defer_runtime_assert(self, orig_expr: Any, *args: Any, **kwargs: Any) -> bool:
        if self.on_assumption and self._maybe_evaluate_static(orig_expr) is None:
            self.on_assumption(orig_expr)
        return super().guard_or_defer_runtime_assert(orig_expr, *args, **kwargs)

    def _set_replacement(self, symbol: Any, value: Any, reason: str) -> None:
        if self.on_replacement:
            self.on_replacement(symbol, value)
        super()._set_replacement(symbol, value, reason)


_SHAPE_ENVS: weakref.WeakSet[ShapeEnv] = weakref.WeakSet()


def _limit_global_caches() -> None:
    """PyTorch keeps a part of every trace for good, which adds up in a process that exports all night."""
    if len(FakeTensorMode.cache) > MOST_CACHED_CALLS:
        FakeTensorMode.cache_clear()
        for shape_env in _SHAPE_ENVS:  # Some gradients leave theirs in a cycle through C++.
            shape_env.fake_tensor_cache.clear()
        for cached in (*vars(ShapeEnv).values(), *vars(symbolic_shapes).values()):
            if hasattr(cached, "cache_clear") and not isinstance(cached, type):
                cached.cache_clear()


def new_fake_mode() -> Any:
    _limit_global_caches()
    shape_env = WatchedShapeEnv()
    _SHAPE_ENVS.add(shape_env)
    return FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)


def new_size_symbol(shape_env: Any, name: str, example: int) -> Any:
    source = ConstantSource(name)
    symbol = shape_env.create_symbol(example, source, DimDynamic.DYNAMIC)
    return shape_env.create_symintnode(symbol, hint=example, source=source)


def new_data_size(shape_env: Any) -> Any:
    with shape_env.ignore_fresh_unbacked_symbols():
        size = shape_env.create_unbacked_symint()
    symbolic_shapes.constrain_range(size, min=0)
    return size


def depends_on_data(symbol: sympy.Symbol) -> bool:
    return symbol_is_type(symbol, (SymT.UNBACKED_INT, SymT.UNBACKED_FLOAT))


def number_of(shape_env: Any, expr: Any, pytype: type) -> Any:
    """The symbolic number for an expression, or a plain one if the expression has no symbols."""
    if not expr.free_symbols:
        return pytype(expr)
    example = expr.xreplace(shape_env.backed_var_to_val)
    return wrap_node(SymNode(expr, shape_env, pytype, None if example.free_symbols else pytype(example)))


def expression_of(number: Any) -> Any:
    return sympy.sympify(number) if isinstance(number, (int, float)) else number.node.expr


def symbol_behind(number: Any) -> Any:
    """The result of `.item()` as an int or a float. PyTorch gives a bool as `symbol == 1`."""
    if not isinstance(number, torch.SymBool):
        return int(number) if isinstance(number, bool) else number
    return number_of(number.node.shape_env, *expression_as_made(number).free_symbols, int)


def equals(number: Any, value: sympy.Basic) -> Any:
    if isinstance(number, torch.SymBool):
        return number if value else torch.sym_not(number)
    return number == number.node.pytype(value)


def real_function(name: str, number: torch.SymFloat) -> Any:
    """A function of `math`, of a symbolic float."""
    expr, hint = getattr(functions, f"OpaqueUnaryFn_{name}")(number.node.expr), number.node.hint
    return wrap_node(
        SymNode(expr, number.node.shape_env, float, None if hint is None else getattr(math, name)(hint))
    )


def has_real_functions(number: Any) -> bool:
    """Whether the number's expression holds more than sums, products and quotients."""
    names = (type(part).__name__ for part in sympy.preorder_traversal(number.node.expr))
    return any(name.startswith(("OpaqueUnaryFn", "FloatPow")) for name in names)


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


def without_asking_sizes() -> contextlib.AbstractContextManager[None]:
    """Inside, PyTorch takes its general way for a dynamic size as it does for one that depends on data."""
    return torch.fx.experimental._config.patch(backed_size_oblivious=True)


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


def lacks_data(tensor: torch.Tensor) -> bool:
    """On the meta device, or fake."""
    return tensor.is_meta or isinstance(tensor, FakeTensor)


def assume(condition: Any) -> None:
    torch._check(condition)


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


def expression_as_made(number: Any) -> Any:
    """Without what tracing has since found its symbols to equal."""
    return number.node._expr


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
