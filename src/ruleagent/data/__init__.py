"""Reading a log, and turning it into pairs and splits."""
