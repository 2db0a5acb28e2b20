"""Relay's ops that move elements, against stock TVM."""

import numpy as np
from building import assert_one_region, build, module_of, random, run, run_stock, var_for
from tvm import relay


def test_views_and_lookups_join_the_region(device):
    image, ids = random((2, 4, 6, 16), "int8"), random((2, 5), "int8").astype("int32") >> 4
    weights = relay.const(random((1, 1, 16, 8), "int8"))
    nhwc = {"data_layout": "NHWC", "kernel_layout": "HWIO", "out_dtype": "int32"}
    y = relay.nn.conv2d(var_for("x", image), weights, **nhwc)
    planar = relay.transpose(y, [0, 3, 1, 2])
    rows = relay.take(relay.const(random((6, 16), "int8")), var_for("ids", ids), axis=0)
    mod = module_of(
        *(relay.nn.depth_to_space(y, 2, "NHWC", mode) for mode in ("DCR", "CRD")),
        *(relay.nn.depth_to_space(planar, 2, "NCHW", mode) for mode in ("DCR", "CRD")),
        relay.nn.space_to_depth(y, 2, "NHWC"),
        relay.nn.space_to_depth(planar, 2, "NCHW"),
        relay.reverse(relay.tile(relay.repeat(y, 2, 1), (1, 1, 2, 1)), 3),
        relay.stack([y, y + y], 2),
        relay.take(y, relay.const(np.array([[7, -1], [2, 30]])), axis=3, mode="clip"),
        relay.broadcast_to(relay.reshape(y, (2, 1, 24, 8)), (2, 3, 24, 8)),
        relay.nn.conv2d(relay.reshape(rows, (2, 1, 5, 16)), weights, **nhwc),
    )
    lib, inputs = build(mod, device), {"x": image, "ids": ids}
    assert_one_region(lib)
    np.testing.assert_equal(run(lib, inputs, device), run_stock(mod, inputs))
