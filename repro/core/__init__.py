"""Types, constants, errors, limits and progress bars. It imports no other layer."""
