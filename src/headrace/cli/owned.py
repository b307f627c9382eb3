"""The process of a `Runtime`: a server that ends with the program that started it."""

from headrace.cli import exit_after, serve_with
from headrace.core.options import ServerArgs
from headrace.engine.child import read_brief

if __name__ == "__main__":
    options = read_brief()["options"]
    exit_after(lambda: serve_with(ServerArgs(**options)))
