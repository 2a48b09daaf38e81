"""Parsing and printing, and nothing else."""
