"""The actor that maintains a prefix's status issue, and the handover between instances. It imports only `runtime`."""
