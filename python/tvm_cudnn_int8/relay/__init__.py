"""The front end for Relay, on TVM 0.19."""

from .partition import partition_for_cudnn_int8
from .reporting import report
from .starting import add_kernels, wait_for_tuning

__all__ = ["add_kernels", "partition_for_cudnn_int8", "report", "wait_for_tuning"]
