"""Random operators reach the graph as ordinary arithmetic on random bits."""

from __future__ import annotations

from exporter import ir
from exporter.frontend.capture.draws import RANDOM_BITS
from exporter.frontend.lowering.registry import rule

rule(RANDOM_BITS)(ir.random_bits)
