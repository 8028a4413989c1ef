"""Checks and timings on seeded weights, shared by `ddim-repro doctor` and benchmarks/."""
