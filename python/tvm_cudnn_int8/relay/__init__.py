"""The front end for Relay, on TVM 0.19."""

from .partition import partition_for_cudnn_int8
from .reporting import report

__all__ = ["partition_for_cudnn_int8", "report"]
