"""Builds branches and loops from the blocks that follow each answer of a decision."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from exporter.ir import Inexpressible, Origin

from .program import FALSE, TRUE, Block, Form, Kind, Role, Step, branch

# Protocol buffers and TOSA limit how deep regions may nest.
_DEEPEST = 4


def join(flag: Step, origin: Origin, otherwise: Block, then: Block) -> Block:
    """One block for both answers. What the two end with alike comes once, after the branch."""
    keys = list({**otherwise.results, **then.results})
    arms = [_with_results(otherwise, then, keys), _with_results(then, otherwise, keys)]
    shared = _alike_at_the_end(*(arm.steps for arm in arms))
    while True:
        tails = [Block(arm.steps[len(arm.steps) - shared :], arm.results) for arm in arms]
        # With nothing shared, only the results remain. Those may differ in their sizes.
        if not shared or (excess := _unshareable(*tails)) == 0:
            break
        shared -= min(excess, shared)
    pairs = _differences(*tails)
    heads = [arm.steps[: len(arm.steps) - shared] for arm in arms]
    step, *results = branch(flag, origin, heads, pairs)
    chosen = dict(zip(pairs, results, strict=True))
    for ours, theirs in zip(*(tail.walk() for tail in tails), strict=True):
        ours.operands = tuple(
            chosen.get(pair, pair[0]) for pair in zip(ours.operands, theirs.operands, strict=True)
        )
        for one, other in zip(ours.blocks, theirs.blocks, strict=True):
            _choose_results(one, other, chosen)
    _choose_results(tails[0], tails[1], chosen)
    return Block([step, *results, *tails[0].steps], tails[0].results)


def _choose_results(ours: Block, theirs: Block, chosen: dict[tuple[Step, Step], Step]) -> None:
    ours.results = {
        key: chosen.get((value, theirs.results[key]), value) for key, value in ours.results.items()
    }


def _with_results(block: Block, other: Block, keys: Sequence[Hashable]) -> Block:
    """A copy with a result for every key."""
    block, fillers = block.copy({}), []

    def missing(key: Hashable) -> Step:
        assert isinstance(key, tuple)
        if key[0] is Role.UPDATE:
            return key[1]
        if key[0] is Role.GOES_ON:
            return FALSE
        fillers.append(other.results[key].of_its_type(Kind.FILLER))
        if fillers[-1].form.type is None or set(fillers[-1].sizes).intersection(other.walk()):
            raise Inexpressible("a loop with several exits gives a result whose size depends on data")
        return fillers[-1]

    results = {key: block.results[key] if key in block.results else missing(key) for key in keys}
    return Block([*fillers, *block.steps], results)


def _outline(step: Step) -> list[object]:
    return [
        (inner.form, len(inner.operands), [(len(block.steps), len(block.results)) for block in inner.blocks])
        for inner in step.walk()
    ]


def _alike_at_the_end(ours: list[Step], theirs: list[Step]) -> int:
    pairs = zip(reversed(ours), reversed(theirs), strict=False)
    differing = (count for count, pair in enumerate(pairs) if _outline(pair[0]) != _outline(pair[1]))
    return next(differing, min(len(ours), len(theirs)))


def _paired_uses(ours: Block, theirs: Block) -> list[tuple[int, Step, Step]]:
    """The values that the two use in the same places, each with the position of the step that uses it."""
    uses = [
        (position, *pair)
        for position, steps in enumerate(zip(ours.steps, theirs.steps, strict=True))
        for one, other in zip(steps[0].walk(), steps[1].walk(), strict=True)
        for pair in zip(one.uses(), other.uses(), strict=True)
    ]
    return uses + [(len(ours.steps), value, theirs.results[key]) for key, value in ours.results.items()]


def _unshareable(ours: Block, theirs: Block) -> int:
    """How many steps must move from the start of the two tails into the arms."""
    twins = dict(zip(ours.walk(), theirs.walk(), strict=True))
    places = {
        inner: position
        for tail in (ours, theirs)
        for position, step in enumerate(tail.steps)
        for inner in step.walk()
    }
    excess = 0
    for position, one, other in _paired_uses(ours, theirs):
        if twins.get(one, one) is other:
            continue
        if one in places or other in places:
            excess = max(excess, 1 + max(places.get(one, 0), places.get(other, 0)))
        elif not one.has_type_of(other):
            excess = max(excess, 1 + position)
    return excess


def _differences(ours: Block, theirs: Block) -> list[tuple[Step, Step]]:
    own = set(ours.walk())
    pairs = ((one, other) for _, one, other in _paired_uses(ours, theirs))
    return [pair for pair in dict.fromkeys(pairs) if pair[0] is not pair[1] and pair[0] not in own]


def loop_while(
    answer: bool, origin: Origin, carried: list[Step], turn: Block, name: Hashable, after: Block
) -> Block:
    """A loop whose only exit is its first decision. `carried` starts with the decision's predicate."""
    following = [turn.results[Role.NEXT, name, place] for place in range(len(carried))]
    step, *finals = _loop(
        (answer, True), origin, carried, carried, Block(turn.steps, dict(enumerate(following)))
    )
    after = after.copy(dict(zip(carried, finals, strict=True)))
    return Block([step, *finals, *after.steps], after.results)


def loop_with_exits(origin: Origin, carried: list[Step], turn: Block, name: Hashable) -> Block:
    """A loop that holds all that follows its exits, and carries the results out of its last turn."""
    own = [(Role.GOES_ON, name), *((Role.NEXT, name, place) for place in range(len(carried)))]
    others = [key for key in turn.results if key not in own]
    if any(
        turn.results[key].form.type is None or set(turn.results[key].sizes).intersection(turn.walk())
        for key in others
    ):
        raise Inexpressible("a loop with several exits gives a result whose size depends on data")
    is_invariant = {key: turn.results[key] not in {*turn.walk(), *carried} for key in others}
    leaving = [key for key in others if not is_invariant[key]]
    fillers = [turn.results[key].of_its_type(Kind.FILLER) for key in leaving]
    body = Block(turn.steps, dict(enumerate(turn.results[key] for key in (*own, *leaving))))
    step, *finals = _loop((True, False), origin, [TRUE, *carried, *fillers], [None, *carried], body)
    results = {key: turn.results[key] for key in others} | dict(zip(leaving, finals[len(own) :], strict=True))
    return Block([*fillers, step, *finals], results)


def _loop(
    test: tuple[bool, bool],
    origin: Origin,
    starts: list[Step],
    standing_for: Sequence[Step | None],
    body: Block,
) -> list[Step]:
    """The loop, followed by its results. In the body, the carried values replace those in `standing_for`."""
    inner = [start.of_its_type(Kind.CARRIED, place) for place, start in enumerate(starts)]
    body = body.copy({old: new for old, new in zip(standing_for, inner, strict=False) if old})
    step = Step(
        Form.of(Kind.LOOP, test, origin=origin), tuple(starts), (Block([*inner, *body.steps], body.results),)
    )
    return [step, *(start.of_its_type(Kind.RESULT, place, step) for place, start in enumerate(starts))]


def flattened(block: Block) -> Block:
    """The same results, with each deep chain of early exits as a series of branches."""
    steps: list[Step] = []
    pending, results = block.steps[::-1], block.results
    while pending:
        step = pending.pop()
        if step.form.kind is Kind.BRANCH and Block([step], {}).depth > _DEEPEST and (lifted := _lifted(step)):
            pending += lifted[::-1]
        else:
            step.blocks = tuple(map(flattened, step.blocks))
            steps.append(step)
    return Block(steps, results)


def _lifted(outer: Step) -> list[Step] | None:
    """Splits a branch into the part before its deepest inner branch, that branch, and the part after it."""
    side = int(outer.blocks[1].depth > outer.blocks[0].depth)
    arm, flag, origin = outer.blocks[side], outer.operands[0], outer.form.origin
    inner = max(arm.steps, key=lambda step: Block([step], {}).depth)
    if inner.form.kind is not Kind.BRANCH:
        return None
    at, deep = arm.steps.index(inner), int(inner.blocks[1].depth > inner.blocks[0].depth)
    before, rest = arm.steps[:at], Block(arm.steps[at:], arm.results)
    own = {*Block(before, {}).walk()}
    crossing = [value for value in rest.outer_values() if value in own]
    picked = [*inner.blocks[0].results.values()]
    if any(value.form.type is None or own.intersection(value.sizes) for value in (*crossing, *picked)):
        return None

    def on_this_side(steps: list[Step], values: list[Step], extra: list[tuple[Step, Step]]) -> list[Step]:
        fillers = [value.of_its_type(Kind.FILLER) for value in values]
        order = 1 if side else -1
        pairs = [pair[::order] for pair in (*zip(fillers, values, strict=True), *extra)]
        return branch(flag, origin, [fillers, steps][::order], pairs)  # type: ignore[arg-type]

    # Off this side, the inner branch must take its shallow arm, which then does nothing.
    first = on_this_side(before, crossing, [(FALSE if deep else TRUE, inner.operands[0])])
    rest = rest.copy(dict(zip(crossing, first[1:], strict=False)))
    inner, shallow = rest.steps[0], rest.steps[0].blocks[1 - deep]
    guarded = on_this_side(shallow.steps, [*shallow.results.values()], [])
    inner.operands = (first[-1],)
    inner.blocks = (Block(guarded, dict(enumerate(guarded[1:]))), inner.blocks[deep])[:: 1 if deep else -1]
    count = 1 + len(picked)
    outer.blocks = (outer.blocks[1 - side], Block(rest.steps[count:], rest.results))[:: 1 if side else -1]
    return [*first, *rest.steps[:count], outer]
