"""A run, as functions on frozen data: prepare, search, finish."""
