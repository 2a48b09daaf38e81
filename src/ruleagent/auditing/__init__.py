"""Accounts that do not belong: one file a detector."""
