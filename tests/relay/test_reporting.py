"""The report counts what the layers really multiply, by either route."""

import building
import pytest
from building import module_of, random, var_for
from tvm import relay

import tvm_cudnn_int8 as ci8
from tvm_cudnn_int8._reasons import Cause


@pytest.mark.parametrize("fusion", [True, False])
def test_products_are_counted_by_their_operands(fusion):
    x = var_for("x", random((1, 4, 2, 2), "int8"))
    for _ in range(2):  # the strategy gives both one program
        sums = relay.nn.conv2d(x, relay.const(random((4, 4, 1, 1), "int8")), out_dtype="int32")
        x = relay.cast(relay.clip(sums, -127, 127), "int8")
    features = relay.nn.batch_flatten(relay.cast(x, "float32"))
    y = relay.asinh(relay.nn.dense(features, relay.const(random((3, 16), "float32"))))
    report = ci8.relay.report(building.build(module_of(y), "cpu", fusion))
    assert str(report).startswith("Convolutions and products: 2 in int8, 1 in float.")
    assert (report.convs_offloaded, report.regions) == (2, 1 if fusion else 3)
    assert report.declined[-1].cause is (Cause.OP if fusion else Cause.FUSION_OFF)
