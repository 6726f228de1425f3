"""The actor of one claimed item, and the only one that updates its job. It imports `runtime`, and no other actor.

`actor` applies the lifecycle table to the `facts`, with the `effects` of each transition. Each phase has one task:
`election`, `attempt`, `delivery`, `review` or `pushing`.
"""
