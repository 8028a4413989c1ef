"""The schema of the settings, its loader and its reference page."""
