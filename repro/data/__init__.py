"""Reads and writes images: data sets, directories, archives and array files."""
