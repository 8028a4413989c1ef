"""Training by DDPM's recipe."""
