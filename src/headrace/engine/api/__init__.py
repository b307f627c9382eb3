"""An API process's side of the engine: the client, the calls that it takes, and `Engine`."""
