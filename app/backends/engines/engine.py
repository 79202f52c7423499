from app.backends.engines import Gauges

__all__ = ["Gauges"]
