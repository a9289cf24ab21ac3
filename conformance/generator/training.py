"""Draws what turns a model into a training step: a loss, labels, an optimizer and clipping."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .choices import Chooser, replaying
from .draft import Code, format_arguments
from .parts import INVALID, Recipe, Training
from .values import Value

# How many numbers a recipe holds for this, and their bound, which every count of options divides.
TRAINING_CHOICES, CHOICE_BOUND = 16, 840

_DECAY: dict[str, Sequence[Any]] = {"weight_decay": [0.1], "maximize": [False, False, True]}
_ADAM: dict[str, Sequence[Any]] = {"betas": [(0.8, 0.9)], "amsgrad": [True], **_DECAY}
_OPTIMIZERS: list[tuple[str, dict[str, Any], Mapping[str, Sequence[Any]]]] = [
    ("SGD", {}, _DECAY),
    ("SGD", {"momentum": 0.9}, {"dampening": [0.2], **_DECAY}),
    ("SGD", {"momentum": 0.8, "nesterov": True}, _DECAY),
    ("Adam", {}, _ADAM),
    ("AdamW", {}, _ADAM),
    ("RMSprop", {}, {"alpha": [0.9], "momentum": [0.5], "centered": [True], **_DECAY}),
    ("Adagrad", {}, {"lr_decay": [0.1], "initial_accumulator_value": [0.5], **_DECAY}),
]


def draw_training(recipe: Recipe, outputs: Sequence[Value], parameters: int, coarse: bool) -> Training:
    """`parameters` counts the model's parameter tensors. `coarse` says that some are of half precision."""
    draw = Chooser(replaying(recipe.training))
    name, fixed, options = draw.pick(*_OPTIMIZERS)
    grouped, rate = draw.one_in(3) and parameters > 1, draw.pick(0.01, 0.003)
    clipping = draw.pick((), (), (), (("clip_grad_norm", 0.1),), (("clip_grad_value", 0.05),))
    loss, invalid_labels = _loss(draw, outputs, recipe.profile == INVALID)
    # With the default epsilon, a gradient of pure rounding noise makes a full step in a random direction.
    epsilon = draw.pick(1e-3, 1e-2, 1e-3, 1e-3, 1e-3, 1e-3, 1e-3, 1e-3 if coarse else 1e-8)
    keywords = {"lr": rate, **fixed, **({} if name == "SGD" else {"eps": epsilon}), **draw.options(**options)}
    groups = "model.parameters()"
    if grouped:
        groups = '[{"params": first}, {"params": others, "lr": 0.005, "weight_decay": 0.2}]'
    optimizer = ["first, *others = model.parameters()"] * grouped
    optimizer.append(f"optimizer = torch.optim.{name}({format_arguments((Code(groups), keywords))})")
    source = "\n".join([*loss, *optimizer])
    return Training(f"optim.{name}", source, clipping, tuple(keywords.items()), invalid_labels)


def _loss(draw: Chooser, outputs: Sequence[Value], invalid: bool) -> tuple[list[str], tuple[int, ...]]:
    """The last output that has a gradient is compared with the labels, and the others are added.

    Gives the source's lines, and with `invalid` the labels that name no class.
    """
    named = [
        (f"output[{i}]" if len(outputs) > 1 else "output", value)
        for i, value in enumerate(outputs)
        if value.flows
    ]
    name, last = named.pop()
    function = draw.pick("mse_loss", "smooth_l1_loss", "binary_cross_entropy_with_logits", "cross_entropy")
    function = "cross_entropy" if invalid and draw.flag() else function
    invalid_labels: tuple[int, ...] = ()
    cast = f".to(torch.{last.dtype})" * (last.dtype != "float32")
    if not last.numel or any(map(last.varies, range(last.rank))):
        term, labels = f"({name} - labels).square().sum() * 0.05", f"normal((), 1.0, seed=1){cast}"
    elif function == "cross_entropy" and last.rank > 1:
        shape = (last.shape[0], *last.shape[2:])
        invalid_labels = (last.shape[1], -1) * invalid
        term, labels = (
            f"F.cross_entropy({name}, labels)",
            f"integers({shape}, 0, {last.shape[1] - 1}, seed=1)",
        )
    else:
        function = "mse_loss" if function == "cross_entropy" else function
        term, labels = f"F.{function}({name}, labels)", f"uniform({last.shape}, 0, 1, seed=1){cast}"
    lines = [f"loss = {term}", *(f"loss = loss + {other}.tanh().sum() * 0.05" for other, _ in named)]
    body = [f"    {line}" for line in lines]
    source = ["def loss_fn(output, labels):", *body, "    return loss\n\n", f"example_labels = {labels}"]
    return source, invalid_labels
