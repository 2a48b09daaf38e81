"""The tools that a language model drives a search with: our own reasoner, or any client of the MCP server."""
