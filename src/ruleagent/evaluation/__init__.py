"""Ranking metrics and paired statistics."""
