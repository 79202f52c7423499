"""Every command that runs or manages the service."""
