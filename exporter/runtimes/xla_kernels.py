"""Gives XLA each convolution's weights in the layout that its CPU kernels read.

A module takes them as PyTorch stores them, and XLA would transpose them on every call. That takes as long as
all the convolutions of ResNet-50.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from .refinement import Module, main_function

# The weights' part of a convolution's dimension numbers, where the spatial axes come last.
_KERNEL_AXES = re.compile(r"x\[(?P<features>o, i|i, o), (?P<spatial>\d(?:, \d)*)\]->")


def lay_out_kernels(module: Module, fixed: Collection[int]) -> dict[int, tuple[int, ...]]:
    """Changes those of the `fixed` arguments that only convolutions read. Gives the order of their axes."""
    from jaxlib.mlir import ir

    main, orders = main_function(module), {}
    arguments = main.regions[0].blocks[0].arguments
    with module.context, ir.Location.unknown():
        for place in fixed:
            uses = list(arguments[place].uses)
            if not all(use.owner.name == "stablehlo.convolution" and use.operand_number == 1 for use in uses):
                continue
            found = [_KERNEL_AXES.search(str(use.owner.attributes["dimension_numbers"])) for use in uses]
            layouts = [match for match in found if match]
            if len(layouts) < len(found) or len({match[0] for match in layouts}) != 1:
                continue
            before = arguments[place].type
            features = (1, 0) if layouts[0]["features"] == "o, i" else (0, 1)
            order = orders[place] = (*range(2, before.rank), *features)
            arguments[place].set_type(
                ir.RankedTensorType.get([before.shape[at] for at in order], before.element_type)
            )
            for use, match in zip(uses, layouts, strict=True):
                numbers = match.string.replace(match[0], f"x[{match['spatial']}, i, o]->")
                use.owner.attributes["dimension_numbers"] = ir.Attribute.parse(numbers)
        results = main.attributes["function_type"].value.results
        signature = ir.FunctionType.get([argument.type for argument in arguments], results)
        main.attributes["function_type"] = ir.TypeAttr.get(signature)
    return orders
