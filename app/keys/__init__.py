"""Making and revoking API keys, which name the contract's classes."""
