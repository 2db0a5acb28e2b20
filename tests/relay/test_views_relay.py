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


def test_indexing_sampling_and_other_ranks_join_the_region(device):
    image = random((2, 4, 6, 8), "int8").astype("float32") / 64
    inputs = {"x": image, "grid": image[:, :2] * 0.61, "ids": random((2, 4, 3, 8), "uint8") % 6}
    inputs["ids"] = inputs["ids"].astype("int32")
    x, grid, ids = (var_for(name, array) for name, array in inputs.items())

    def weights(*shape):
        return relay.const(random(shape, "int8").astype("float32") / 128)

    y = relay.nn.conv2d(x, weights(4, 4, 1, 1), channels=4, kernel_size=(1, 1))
    line, volume = relay.reshape(y, (2, 4, 48)), relay.reshape(y, (2, 4, 2, 3, 8))
    planes = relay.const(np.array([[[0], [1]], [[3], [3]]]))
    mod = module_of(
        relay.nn.conv1d(line, weights(3, 4, 3), strides=2, padding=(1, 2)),
        relay.nn.conv1d_transpose(line, weights(4, 3, 3), strides=(2,), padding=(1,)),
        relay.nn.conv3d(volume, weights(3, 4, 2, 3, 1), padding=(1, 1, 0, 0, 2, 1)),
        relay.nn.conv3d_transpose(volume, weights(4, 3, 2, 2, 2), strides=(2, 1, 1)),
        relay.nn.max_pool1d(line, 3, 2, padding=1),
        relay.nn.avg_pool1d(line, 3, 2, padding=1),
        relay.nn.adaptive_avg_pool1d(line, 5),
        relay.nn.adaptive_avg_pool3d(volume, (2, 2, 3)),
        relay.nn.global_max_pool2d(y),
        relay.nn.mirror_pad(y, [(0, 0), (0, 0), (1, 2), (2, 0)], "REFLECT"),
        relay.cumsum(y, 2),
        relay.trilu(y, 1),
        relay.trilu(y, -2, upper=False),
        relay.gather(y, 2, ids),
        relay.scatter_nd(y, planes, relay.strided_slice(-y, [0], [1], axes=[1])),
        relay.image.grid_sample(y, grid),
        relay.image.grid_sample(y, grid, "nearest", padding_mode="border", align_corners=False),
        relay.image.resize1d(line, (20,)),
        relay.image.resize2d(y, (9, 5), method="cubic", cubic_alpha=-0.6),
        relay.image.resize3d(volume, (3, 5, 6)),
        relay.nn.upsampling(y, 2, 2, method="bicubic"),
    )
    lib = build(mod, device)
    assert_one_region(lib)
    for at, pair in enumerate(zip(run(lib, inputs, device), run_stock(mod, inputs), strict=True)):
        np.testing.assert_allclose(*pair, 1e-5, 1e-4, err_msg=f"output {at}")
