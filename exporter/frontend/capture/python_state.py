"""The Python state that one call leaves for the next: how it is described, and how a trace starts from it."""

from __future__ import annotations

import contextlib
import enum
import types
import weakref
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx

from exporter.artifact.manifest import Role
from exporter.frontend import stores, torch_private
from exporter.frontend.methods import named_roots
from exporter.frontend.snapshot import ATOMS, BOUND_BUILTINS, Snapshot, Spot, Store, rebuilt
from exporter.frontend.tensors import SYMBOLIC
from exporter.ir import Inexpressible

from .digests import UNKNOWN, Digest, Digests, Varies
from .hidden_state import Sealed, is_iterator, put_stand_ins
from .session import Call, Session
from .watched import Reads, Watched, watched_draws

_SEQUENCES = (stores.LIST, stores.DEQUE)


class Token(NamedTuple):
    """Describes one value. The code of a call cannot tell two values apart that have equal tokens."""

    kind: Hashable
    detail: Hashable = None
    can_be_watched: bool = False


ANY = "any value of the kind"


@dataclass
class LeftTensor:
    """A traced tensor that outlives its trace."""

    dtype: torch.dtype
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    requires_grad: bool
    digest: Digest
    real: torch.Tensor | None  # The model's own tensor, if this one is its stand-in.


@contextlib.contextmanager
def state_before(call: Call) -> Iterator[State]:
    """The state that the first call starts from. Afterwards the user's objects are as they were."""
    roots = [*named_roots(call.model), ("loss_fn", call.loss_fn), ("optimizer", call.optimizer)]
    original = Snapshot(roots)
    try:
        yield State(roots, Snapshot(roots) if put_stand_ins(original) else original)
    finally:
        original.restore()


class State:
    """A snapshot, with what is known of the traced values in it."""

    def __init__(self, roots: list[tuple[str, Any]], snapshot: Snapshot, first: State | None = None) -> None:
        self.roots, self.snapshot = roots, snapshot
        self.first = first or self
        self.tensors: dict[int, LeftTensor] = {}
        self.has_sizes = False  # Whether something in the state depends on a dynamic size.
        self.names: dict[Hashable, str] = {}
        self.watched_sources: dict[Hashable, frozenset[Hashable]] = {}
        self._tokens: dict[Hashable, Token] | None = None

    @property
    def has_data(self) -> bool:
        """Whether a tensor in the state depends on a call's data."""
        return any(
            left.real is None and left.digest.varies is Varies.WITH_DATA for left in self.tensors.values()
        )

    def now(self, session: Session, digests: Digests) -> State:
        """The state that the user's objects hold at this moment of a trace."""
        state = State(self.roots, Snapshot(self.roots, self.first.snapshot), self.first)
        for tensor in state.snapshot.tensors():
            if torch_private.is_traced(tensor) and id(tensor) not in self.first.snapshot.spots:
                state.tensors[id(tensor)] = _left(tensor, session, digests)
        state.tokens()
        return state

    def tokens(self) -> dict[Hashable, Token]:
        """A token for each store's keys, under the store's path, and one for each of its items."""
        if self._tokens is None:
            self._tokens = {}
            for store in self.snapshot.stores:
                self._describe(store, self._tokens)
        return self._tokens

    def _describe(self, store: Store, tokens: dict[Hashable, Token]) -> None:
        kind, spot, items = store.kind, store.spot, store.items
        self.names[spot.path] = spot.name
        if kind is stores.SET:
            tokens[spot.path] = Token(
                set, frozenset(self._token(item, spot) for item in items.values()), True
            )
            return
        if kind is not stores.CELL and type(data := items.get(stores.WHOLE, items.get("checksum"))) is bytes:
            tokens[spot.path] = Token(bytes, data, True)
            return
        if store.is_hook_table:
            # A hook that each call registers anew does nothing the second time, if it does nothing the first.
            known = self.first.snapshot.spots
            items = {
                getattr(hook, "__code__", key) if id(hook) not in known else key: hook
                for key, hook in items.items()
            }
        if kind in _SEQUENCES:
            tokens[spot.path] = Token(list, len(items), True)
        elif kind is stores.DICT:
            keys = tuple(self._token(key, spot) for key in items)
            tokens[spot.path] = Token(dict, keys, not store.is_hook_table)
        for key, value in items.items():
            place = spot.at(key)
            self.names[_item_path(place)] = spot.name if kind in _SEQUENCES else place.name
            tokens[_item_path(place)] = self._token(value, place)

    def _token(self, value: Any, spot: Spot) -> Token:
        kind: Any = type(value)
        if kind is Watched:
            self.watched_sources[_item_path(spot)] = value._sources
            inner = self._token(value._value, spot)
            return Token(inner.kind, ANY, inner.can_be_watched)
        if kind in ATOMS:
            return Token(kind, repr(value), kind in (int, float, complex, str, bytes))
        if issubclass(kind, SYMBOLIC):
            self.has_sizes |= value.node.hint is not None
            return Token(value.node.pytype, ANY if value.node.hint is None else str(value))
        if (left := self.tensors.get(id(value))) is not None:
            if left.real is not None:
                return self._token(left.real, spot)
            self.has_sizes |= left.digest.varies is Varies.WITH_SIZES or any(
                isinstance(size, torch.SymInt) and size.node.hint is not None for size in left.shape
            )
            sizes = tuple(self._token(size, spot) for size in left.shape)
            detail = ANY if left.digest.varies is Varies.WITH_DATA else left.digest.text
            return Token((left.dtype, sizes, left.requires_grad), detail, True)
        if issubclass(kind, tuple):
            return Token(kind, tuple(self._token(part, spot) for part in value), True)
        if kind is types.MethodType or kind in BOUND_BUILTINS:
            function = getattr(value, "__func__", value.__name__)
            return Token(kind, (self._token(function, spot), self._token(value.__self__, spot)))
        if kind is weakref.ref:
            return Token(kind, self._token(value(), spot))
        if is_iterator(value):
            return Token(kind)
        found = self.snapshot.spots.get(id(value))
        if found and (stores.kind_of(kind) or kind is types.FunctionType or self._has_attributes(value)):
            return Token(getattr(value, "__code__", kind), found.path)
        if issubclass(kind, (enum.Enum, torch.Tensor, type)) or callable(value):
            return Token(kind, id(value))
        # Such as a NumPy scalar, a Decimal or a path.
        return Token(kind, value if kind.__hash__ and kind.__eq__ is not object.__eq__ else id(value), True)

    def _has_attributes(self, value: Any) -> bool:
        if isinstance(value, torch.Tensor):
            return False
        kind: type = type(value)
        return id(getattr(value, "__dict__", None)) in self.snapshot.spots or (
            bool(stores.slots_of(kind)) and id(kind) in self.snapshot.spots
        )

    def changes_since(self, earlier: State) -> list[Hashable]:
        """The paths at which this state is not one of those that the earlier state stands for."""
        old, new = earlier.tokens(), self.tokens()
        return [path for path in {**new, **old} if not _covers(old.get(path), new.get(path))]

    def only_fills(self, path: Hashable, earlier: State) -> bool:
        """Whether the change at the path is the kind that fills a cache, and no record of the call."""
        old, new = earlier.tokens().get(path), self.tokens().get(path)
        return new is None or (
            new.detail is not ANY and (old is None or old.kind != new.kind or new.kind is dict)
        )

    def can_watch(self, path: Hashable, earlier: State) -> bool:
        old, new = earlier.tokens().get(path), self.tokens().get(path)
        return old is not None and new is not None and new.can_be_watched and old.kind == new.kind

    def refuse_shared_arrays(self, session: Session) -> None:
        """A tensor and a NumPy array over the same memory are separate values to a trace."""
        updated = [
            session.inputs[slot.of]
            for slot in session.outputs.values()
            if slot.role is Role.UPDATE and slot.of
        ]
        for store in self.snapshot.stores:
            if store.kind is stores.ARRAY:
                low, high = np.lib.array_utils.byte_bounds(store.holder)
                used = (slot for slot in session.inputs.values() if slot.node.users)
                for slot in used if store.is_changed() else updated:
                    if slot.value is not None and slot.role is not Role.INPUT:
                        with torch_private.outside_the_trace():
                            memory = slot.value.untyped_storage()
                        if memory.data_ptr() < high and low < memory.data_ptr() + memory.nbytes():
                            raise Inexpressible(
                                f"the call changes the memory that {slot.name} shares with the NumPy array "
                                f"{store.spot.name}"
                            )


class Start:
    """Puts a state into the user's objects at the start of a trace.

    The places in `watched` get stand-ins for any value. Each dynamic size in the state is moved by `shift`,
    as if the earlier call had been of another size. With `is_described`, even a first call that changes
    nothing gives an outcome.
    """

    def __init__(
        self, state: State, watched: Collection[Hashable] = (), shift: int = 0, is_described: bool = False
    ) -> None:
        self.state, self.watched, self.shift, self.is_described = state, watched, shift, is_described
        self.given: dict[fx.Node, Digest] = {}
        self.reads = Reads(self._unknown_number)
        self._replaced: dict[int, Any] = {}

    @contextlib.contextmanager
    def applied(self, session: Session) -> Iterator[None]:
        self._session, self._replaced = session, {}
        if self.state is self.state.first:
            yield
            return
        try:
            self.state.snapshot.restore(self._replace)
            with watched_draws(lambda generator: self._replace(generator, Spot(None, ""))):
                yield
        finally:
            self.state.snapshot.restore()

    def _replace(self, value: Any, spot: Spot) -> Any:
        kind: Any = type(value)
        path = _item_path(spot)
        if id(value) in self.state.tensors:
            left = self.state.tensors[id(value)]
            if id(value) not in self._replaced:
                is_real = left.real is not None
                self._replaced[id(value)] = left.real if is_real else self._tensor(left, path in self.watched)
            return self._replaced[id(value)]
        if issubclass(kind, SYMBOLIC):
            return self._number(value)
        if is_iterator(value):
            return self._replaced.setdefault(id(value), Sealed(spot.name))
        if stores.kind_of(kind) and id(value) in self.state.snapshot.spots:
            own = self.state.snapshot.spots[id(value)].path
            if own not in self.watched:
                return value
            return self._replaced.setdefault(id(value), Watched(value, frozenset([own]), self.reads))
        value = rebuilt(value, lambda part: self._replace(part, spot.at(None)))
        return Watched(value, frozenset([path]), self.reads) if path in self.watched else value

    def _unknown_number(self, like: Any) -> Any:
        shape_env = self._session.fake_mode.shape_env
        kind = like.node.pytype if isinstance(like, SYMBOLIC) else type(like)
        with shape_env.ignore_fresh_unbacked_symbols():
            return getattr(shape_env, f"create_unbacked_sym{kind.__name__}")()

    def _number(self, number: Any) -> Any:
        if not isinstance(number, SYMBOLIC):
            return number
        if (hint := number.node.hint) is None:
            return self._unknown_number(number)
        if isinstance(number, torch.SymInt) and not self.shift:
            return self._session.fake_mode.shape_env.create_symintnode(number.node.expr, hint=hint)
        if isinstance(number, torch.SymBool):
            return bool(hint) != bool(self.shift)
        return hint + self.shift if number.node.expr.free_symbols else hint

    def _tensor(self, left: LeftTensor, is_watched: bool) -> torch.Tensor:
        shape = [self._number(size) for size in left.shape]
        for size in shape:
            torch_private.assume(size >= 0)
        is_static = all(type(size) is int for size in (*left.shape, *left.strides))
        leaf = self._session.add_leftover(left.dtype, shape, left.strides if is_static else None)
        # Autograd forbids updating a leaf in place.
        tensor = leaf.requires_grad_(left.requires_grad).clone()
        is_known = not is_watched and left.digest.varies <= (
            Varies.NEVER if self.shift else Varies.WITH_SIZES
        )
        for made in (leaf, tensor):
            self.given[self._session.node_of(made)] = left.digest if is_known else UNKNOWN
        return tensor


def _item_path(spot: Spot) -> Hashable:
    """A new container goes by the path of its place, so the place itself needs another."""
    return spot.path, Token


def _covers(old: Token | None, new: Token | None) -> bool:
    return old == new or (old is not None and new is not None and old.detail is ANY and old.kind == new.kind)


def _left(tensor: torch.Tensor, session: Session, digests: Digests) -> LeftTensor:
    digest = digests.of_tensor(tensor)
    with torch_private.outside_the_trace():
        real = session.real_behind(tensor)
        return LeftTensor(
            tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.requires_grad, digest, real
        )
