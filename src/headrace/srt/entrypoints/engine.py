from headrace.engine.api.engine import Engine

__all__ = ["Engine"]
