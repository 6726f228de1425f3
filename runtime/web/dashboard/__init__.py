"""The dashboard: static pages that call the control API. It may import `runtime.control`, where queries are added."""
