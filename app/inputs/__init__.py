"""Reading and checking a user's file of requests."""
