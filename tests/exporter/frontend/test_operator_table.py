import pytest
import torch

from exporter.frontend.capture.kernels import COMPOSITES, FAKES
from exporter.frontend.lowering import registry
from exporter.frontend.operator_table import OperatorTable

aten = torch.ops.aten
REGISTRATIONS = {
    "rule": (registry.RULES, registry.rule),
    "pointwise": (registry.RULES, registry.pointwise),
    "widened": (registry.RULES, registry.widened),
    "fallback": (registry.FALLBACK_RULES, registry.fallback_rule),
    "complex": (registry.COMPLEX_RULES, registry.complex_rule),
    "decomposition": (registry.DECOMPOSITIONS, registry.decomposition),
    "fake": (FAKES, lambda op: lambda kernel: FAKES.register([op], kernel)),
    "composite": (COMPOSITES, lambda op: lambda kernel: COMPOSITES.register([op], kernel)),
}


@pytest.mark.parametrize("kind", REGISTRATIONS)
def test_a_second_built_in_entry_is_an_error(kind):
    table, decorator = REGISTRATIONS[kind]
    op, first = next(iter(table.items()))
    with pytest.raises(ValueError, match="already has a"):
        decorator(op)(lambda x: x)
    assert table[op] is first


def test_the_parts_of_a_table_may_not_overlap():
    with pytest.raises(ValueError, match=r"aten\.neg\.default already has a kernel"):
        OperatorTable("kernel", {aten.neg.default: torch.neg}, {aten.neg.default: torch.abs})
