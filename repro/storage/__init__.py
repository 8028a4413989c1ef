"""Atomic files, shards, archives, tensor files and downloads."""
