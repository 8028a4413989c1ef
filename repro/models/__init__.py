"""Model sources, loading, identification, and the denoiser that predicts ε."""
