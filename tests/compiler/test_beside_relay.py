"""What the Relay suite, in tests/relay, checks on its side too."""

import pytest

import tvm_cudnn_int8 as ci8
from support.net import Net
from support.processes import run_python


@pytest.mark.parametrize("model", ["t4", "rtx-2080-ti", "rtx-3080", "a100", "h100"])
def test_compiles_for_each_card(model):
    net = Net()
    y = net.quantize(net.conv_layer(net.quantized_input(16, 16, 1, 1), 32), 0.1)
    y = net.dense_layer(net.reshape(net.dequantize(y, 0.1), 32), 32)
    report = ci8.compile(net.module(y), f"cuda -model={model} -libs=cudnn").report
    assert report == ci8.Report(convs_total=1, convs_offloaded=1, regions=1)


def test_nothing_of_relay_is_imported(tmp_path):
    run_python(
        """
        import sys, tvm
        from tvm_cudnn_int8 import *

        names = "relay", "_hooks.workarounds", "_runtime.tvm19"
        ours = {f"tvm_cudnn_int8.{name}" for name in names}
        assert relax and not ours & {*sys.modules}
        """,
        tmp_path,
    )
    with pytest.raises(AttributeError, match=r"needs TVM 0\.19"):
        _ = ci8.relay
