"""Everything that speaks to a vLLM server, and knows its ways."""
