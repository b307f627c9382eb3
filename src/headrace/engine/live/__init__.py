"""Changing a running engine: new weights, pauses, and memory lent to a trainer.

`api.weight_calls` is the API's side, `steward` that of the loop, and `keeper` that of each rank.
"""
