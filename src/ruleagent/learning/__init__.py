"""Weights learned by gradient, and written as rules."""
