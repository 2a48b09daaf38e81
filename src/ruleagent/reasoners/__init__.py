"""The reasoners that make the agent's choices."""
