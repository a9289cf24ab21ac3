"""Aims each example at the target's operators, attributes and adjacent pairs that earlier ones have not had.

An example must not depend on which others have finished, or on where they ran. So the guide does not watch
the run. It reckons what has run from its own earlier aims, and from a survey of what each operator exports
to.
"""

from __future__ import annotations

import functools
import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np

from .operators import EVERYDAY
from .plan import Aim, Space, favoured

SURVEYS = Path(__file__).with_name("surveys")
SYNONYMS = "onnx-synonyms"
# The guide starts afresh after this many examples, so that a late one needs no long reckoning.
_EPOCH = 2048
_TURNS = (
    *("plain", "chains", "plain", "ties", "chains", "synonyms", "chains", "nonfinite"),
    *("plain", "chains", "plain", "ties", "chains", "plain", "chains", "plain"),
)
_AIMED_STEPS, _CHAIN_LENGTH = 3, 4
# An aim may be missed, or met with data that hides a fault, so a goal keeps this share of its worth.
_WORTH_KEPT = 0.3
_WORTH_OF_RARE_OPERATORS = 0.1
_FEWEST_HOLDERS = 2


class Surveyed(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one of the generator's operators usually exports to."""

    first: tuple[str, ...] = ()  # The target's operators that read its operand. Empty if it exports to many.
    last: str = ""  # The one that makes its result, if that is a float.
    features: dict[
        str, float
    ] = {}  # Rare operators and attributes, each with the share of exports that has it.


@functools.cache
def survey_of(name: str) -> dict[str, Surveyed]:
    """A format without a survey of its own goes by StableHLO's."""
    path = SURVEYS / f"{name}.json"
    stored = json.loads((path if path in SURVEYS.iterdir() else SURVEYS / "stablehlo.json").read_bytes())
    return msgspec.convert(stored, dict[str, Surveyed])


class _Features:
    """Deals the operators that promise the most that is new. Each operator is itself a feature."""

    def __init__(self, keys: list[str], survey: dict[str, Surveyed], random: np.random.RandomState) -> None:
        self._keys = [str(key) for key in random.permutation(keys)]
        rows = [
            {f"{key} {self._keys[:at].count(key)}": 1.0, **survey.get(key, Surveyed()).features}
            for at, key in enumerate(self._keys)
        ]
        columns = {name: at for at, name in enumerate(sorted({name for row in rows for name in row}))}
        self._rows = np.array([at for at, row in enumerate(rows) for _ in row], int)
        self._columns = np.array([columns[name] for row in rows for name in row], int)
        self._shares = np.array([share for row in rows for share in row.values()])
        self._worth = random.uniform(0.2, 1, len(columns))  # So that short runs differ from seed to seed.

    def deal(self, count: int) -> tuple[str, ...]:
        dealt = []
        for _ in range(count if self._keys else 0):
            best = int(np.bincount(self._rows, self._shares * self._worth[self._columns]).argmax())
            own = self._rows == best
            self._worth[self._columns[own]] *= 1 - (1 - _WORTH_KEPT) * self._shares[own]
            self._worth /= self._worth.max()
            dealt.append(self._keys[best])
        return tuple(dealt)


class _Pairs:
    """Walks through the target's operators, along the pairs that are worth the most.

    Compilers fuse what real networks have, so the pairs of everyday operators come first.
    """

    def __init__(self, keys: list[str], survey: dict[str, Surveyed], random: np.random.RandomState) -> None:
        self._random = random
        stages: dict[tuple[tuple[str, ...], str], list[str]] = defaultdict(list)
        for key in keys:
            if (found := survey.get(key)) and found.first:
                stages[found.first, found.last].append(key)
        self._stages = [tuple(each) for each in stages.values()]
        names = sorted({name for first, last in stages for name in (*first, last)})
        self._first = np.array([[name in first for name in names] for first, _ in stages], bool)
        self._last = [names.index(last) if last else None for _, last in stages]
        everyday = {
            name
            for (first, last), each in stages.items()
            if EVERYDAY.intersection(each)
            for name in (*first, last)
        }
        worth = np.array([1 if name in everyday else _WORTH_OF_RARE_OPERATORS for name in names])
        self._worth = np.outer(worth, worth) * np.array([bool(name) for name in names])

    def walk(self, length: int) -> tuple[tuple[str, ...], ...]:
        chain: list[tuple[str, ...]] = []
        last = None
        for position in range(length if self._stages else 0):
            self._worth /= self._worth.max()
            promise = self._worth.max(axis=1) + self._worth.mean(axis=1)
            ahead = np.array([0 if each is None else promise[each] for each in self._last])
            now = 0 if last is None else (self._first * self._worth[last]).max(axis=1)
            scores = (now + 0.2 * ahead * (position < length - 1)) * self._random.uniform(0.9, 1, len(ahead))
            best = int(scores.argmax())
            if last is not None:
                self._worth[last, self._first[best]] *= _WORTH_KEPT
            chain.append(self._stages[best])
            last = self._last[best]
        return tuple(chain)


@dataclass
class _Epoch:
    decks: dict[str, _Features]
    pairs: _Pairs
    aims: list[Aim] = field(default_factory=list)


@functools.lru_cache(maxsize=8)
def _epoch(seed: int, number: int, space: Space) -> _Epoch:
    # NumPy promises the same stream from this generator in every release.
    random = np.random.RandomState([number % 2**32, *(seed >> shift & 0xFFFFFFFF for shift in (0, 32))])
    survey, keys = survey_of(space.format), [each.key for each in space.operators("plain")]
    decks = {"plain": _Features(keys, survey, random)}
    for profile in ("ties", "nonfinite"):
        decks[profile] = _Features([each.key for each in favoured(space, profile)], {}, random)
    if space.synonyms:
        respelled = survey_of(SYNONYMS)
        decks["synonyms"] = _Features([key for key in keys if key in respelled], respelled, random)
        decks["rare"] = _Features(_with_rare_operators(keys, survey), {}, np.random.RandomState(seed % 2**32))
    return _Epoch(decks, _Pairs(keys, survey, random))


def _with_rare_operators(keys: list[str], survey: dict[str, Surveyed]) -> list[str]:
    holders = Counter(name for row in survey.values() for name in row.features if "." not in name)
    rare = {name for name, count in holders.items() if count <= _FEWEST_HOLDERS}
    return [key for key in keys if key in survey and not rare.isdisjoint(survey[key].features)]


def aim_of(seed: int, number: int, space: Space) -> Aim:
    epoch = _epoch(seed, number // _EPOCH, space)
    while len(epoch.aims) <= number % _EPOCH:
        epoch.aims.append(_next_aim(epoch, space))
    return epoch.aims[number % _EPOCH]


def _next_aim(epoch: _Epoch, space: Space) -> Aim:
    turn, most = _TURNS[len(epoch.aims) % len(_TURNS)], space.max_operators
    if turn == "chains" and most > 1:
        chains = tuple(
            epoch.pairs.walk(min(most, _CHAIN_LENGTH)) for _ in range(max(most // _CHAIN_LENGTH, 1))
        )
        if all(chains):  # A gradient would read the values between the operators, which prevents fusion.
            return Aim("plain", "forward", chains=chains, form="finite")
    if turn == "synonyms" and space.synonyms:
        # Some of ONNX's own operators, such as GRU, are written only in a forward model.
        is_forward = len(epoch.aims) // len(_TURNS) % 2
        aimed = (*epoch.decks[turn].deal(2 * _AIMED_STEPS), *epoch.decks["rare"].deal(2 * is_forward))
        return Aim("plain", "forward" if is_forward else None, aimed[:most], form=turn)
    profile = turn if turn in space.profiles else "plain"
    return Aim(profile, operators=epoch.decks[profile].deal(min(most, _AIMED_STEPS)))
