"""Plans a run from its config, and executes its stages as Snakemake jobs."""
