"""Create the terminal console. This module does not import pandas."""

from rich.console import Console


def create_console() -> Console:
    """Disable markup, because the printed names come from users' files."""
    return Console(markup=False, highlight=False, emoji=False)
