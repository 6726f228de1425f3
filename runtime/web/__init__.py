"""The fleet's HTTP server: the control API's transport, the dashboard, webhooks, metrics and health checks.

It may import `runtime.control` and the layers below that. API requests are defined in `runtime.control`, not here.
"""
