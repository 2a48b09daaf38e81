"""What every other package shares: errors, settings, random streams, threads and the cache."""
