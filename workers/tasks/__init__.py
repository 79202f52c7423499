"""The short Celery tasks, and the reconciler that finds them due."""
