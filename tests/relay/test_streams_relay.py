"""The rule for threads and streams that docs/relay.md gives."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm
from building import (
    HAS_CUDA,
    executor_for,
    module_of,
    random,
    run_stock,
    target_for,
    tensors_on,
    var_for,
)
from tvm import relay
from tvm.contrib import graph_executor
from tvm.runtime.vm import VirtualMachine

import tvm_cudnn_int8 as ci8

THREADS = 8


def split_module(x):
    """Two convolutions around an op that is left to TVM."""

    def conv(data, seed):
        weights = relay.const(random((16, 16, 1, 1), "int8", seed))
        sums = relay.nn.conv2d(data, weights, kernel_size=(1, 1), channels=16, out_dtype="int32")
        return relay.cast(relay.clip(relay.right_shift(sums, relay.const(9)), -127, 127), "int8")

    return module_of(conv(relay.reverse(conv(var_for("x", x), 1), 0), 2))


def graph_runners(mod, target, place):
    lib = relay.build(mod, target)
    assert ci8.relay.report(lib).regions == 2

    def runner(module):
        def run(x):
            module.set_input("x", x)
            place.sync()
            module.run()
            return module.get_output(0)

        return run

    return [runner(graph_executor.GraphModule(lib["default"](place))) for _ in range(THREADS)]


def vm_runners(mod, target, place):
    executable = relay.vm.compile(mod, target)

    def runner(vm):
        return lambda x: vm.run(tvm.nd.array(x, place))

    return [runner(VirtualMachine(executable, place, "naive")) for _ in range(THREADS)]


@pytest.mark.parametrize("runners_of", [graph_runners, vm_runners])
def test_an_executor_and_a_stream_for_each_thread(runners_of, device):
    x = random((THREADS, 16, 32, 32), "int8")
    mod, place = split_module(x), tensors_on(device)
    expected = run_stock(mod, {"x": x})
    with ci8.options(executor=executor_for(device)), tvm.transform.PassContext(opt_level=3):
        runners = runners_of(mod, target_for(device), place)
    has_streams = device == "cuda" and HAS_CUDA

    def count_wrong(thread):
        run, wrong = runners[thread], 0
        run(x)  # the VM copies its constants in its first run, on the default stream
        place.sync()
        stream = place.create_raw_stream() if has_streams else None
        place.set_raw_stream(stream)
        for call in range(thread, thread + (200 if has_streams else 8)):
            result = run(np.roll(x, call, 0))
            place.sync(stream)
            wrong += not np.array_equal(result.numpy(), np.roll(expected, -call, 0))
        return wrong

    with ThreadPoolExecutor(THREADS) as pool:
        assert sum(pool.map(count_wrong, range(THREADS))) == 0
