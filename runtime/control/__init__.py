"""The control API: the operator's queries and actions, written once for the command line and the dashboard.

It may import `runtime.agent` and the layers below that. A query reads the store and changes nothing. An action writes
only through a state owner or a board's outbox.

To add a query, for the dashboard or for a command:

1. `requests.py`: add a `Query` Struct. Its tag is its path, so `tag="spend"` is served at `GET /api/spend`.
2. `views.py`: add the Struct that it returns.
3. Write `handler(fleet, request)` in the module of its subject, such as `overview.py` or `item_detail.py`,
   and list it in `STORE_QUERIES` in `handlers.py`. It then also works while the fleet is stopped.
4. If it needs new SQL, name the statement in `runtime/state/store/sql/queries.sql`, and run it on `fleet.store`.
   A scan that grows with the board also needs an entry in `ASYNC_HANDLERS` that uses `Store.run_read`.

`runtime.web` needs no change: a page calls `fetchQuery("spend")`. An `Action` takes the same steps, with its handler in
`actions.py`, `editing.py` or `tracking.py`, and in `ASYNC_HANDLERS`.
"""
