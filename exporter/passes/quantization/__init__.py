"""Passes for quantised graphs: finding their levels, storing those in few bits, and computing on integers."""
