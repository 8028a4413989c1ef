"""Parse a table of results, compare it with the paper, and diagnose deviations."""
