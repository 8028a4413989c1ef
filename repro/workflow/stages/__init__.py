"""One module per Snakemake rule, which defines `STAGE`, and the modules that they share."""
