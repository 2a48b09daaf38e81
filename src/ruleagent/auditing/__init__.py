"""The audit of a log: one file a check, for dirty rows and for accounts that do not belong."""
