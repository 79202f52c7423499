"""Who is calling, and the audit log of what they did."""
