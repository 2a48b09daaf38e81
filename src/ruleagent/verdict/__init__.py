"""Whether cleaning helped, judged on test data."""
