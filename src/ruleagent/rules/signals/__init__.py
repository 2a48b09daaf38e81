"""What a rule can know about a pair."""
