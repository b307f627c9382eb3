"""The loop, the processes around it, and the wiring that turns options into objects.

An API process runs `api`. The engine process begins in `process`, has `wiring` build a `rank` and
a `loop`, and hears its clients through `channels`.
"""
