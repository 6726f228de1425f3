"""Reads the usage of model calls from their requests and replies, and prices it. No I/O.

It may import `runtime.domain` and the gateway's errors.
"""

from runtime.execution.gateway.metering.errors import encode_error_body
from runtime.execution.gateway.metering.meter import CallMeter, Termination, open_meter
from runtime.execution.gateway.metering.pricing import load_prices

__all__ = ["CallMeter", "Termination", "encode_error_body", "load_prices", "open_meter"]
