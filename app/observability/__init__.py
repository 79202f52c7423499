"""What the service tells its operator's tools: metrics and health."""
