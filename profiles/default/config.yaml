# Snakemake loads this profile automatically. Outputs are written atomically and their paths contain
# their cache keys, so an existing output is complete and current. Rerunning its job would also make
# Snakemake skip the missing jobs downstream of an `ancient` input.
ignore-incomplete: true
rerun-triggers: [mtime]
scheduler: greedy
show-failed-logs: true
# Snakemake's lock remains after a kill and does not cover its jobs, so the run lock replaces it.
nolock: true
keep-going: true
