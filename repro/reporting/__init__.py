"""Render results as terminal output, an HTML report, charts, Markdown and LaTeX."""
