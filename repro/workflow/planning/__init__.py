"""The plan, its job graph, its paths and its read-only state. No module imports torch."""
