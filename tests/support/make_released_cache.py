"""Writes tests/fixtures/released/cache.zip, given the libtvm_cudnn_int8.so of commit 5dc85b4.

PYTHONPATH=tests python -m support.make_released_cache LIBRARY
"""

import sys
import tempfile
from pathlib import Path

from support.fake_gpu import CUDNN_FAILED, ROOT, Rule, fake_process
from tvm_cudnn_int8._tools.cache_files import export_cache

ARCHIVE = ROOT / "tests/fixtures/released/cache.zip"
# So split_k wins, and cuDNN is rejected for a reason that passes.
RULES = Rule(subject="conv_split_k", microseconds=5), Rule("cudnnCreate", error=CUDNN_FAILED)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache, fake_process(Path(sys.argv[1])) as gpu:
        gpu.set_rules(*RULES)
        gpu.run(gpu.load(cache), 1)
        export_cache(Path(cache), ARCHIVE)
        gpu.unload(0)
        gpu.take_breaches()  # that release waits for an event with no context current
