"""Optimized layers, the passes that insert them into each network, and backend selection."""
