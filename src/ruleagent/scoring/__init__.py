"""Applying known rules to a log, with no search."""
