"""The export options, and the stages from a captured graph to an artifact."""
