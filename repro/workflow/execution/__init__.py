"""Starts Snakemake and its jobs, allocates resources to them, and reports their progress."""
