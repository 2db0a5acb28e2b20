"""Serves a compiled library from NVIDIA's Triton Inference Server, which batches the requests.

    pip install nvidia-pytriton
    python examples/triton_server.py resnet50_pixels.so [--device cpu]

The model has the file's name, and the library's own inputs and outputs. It listens on this machine
alone unless --address says otherwise: Triton asks no client who it is.
"""

import argparse
import os
import sysconfig
from pathlib import Path

import numpy as np
from pytriton.decorators import batch
from pytriton.model_config import DynamicBatcher, ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig
from tritonclient.utils import InferenceServerException

import tvm_cudnn_int8 as ci8

CALLS_AT_ONCE = 2  # one batch is copied while the other runs
# On a busy machine, PyTriton's second instance may call the first before that listens.
STARTS = 3


def described(tensors: tuple) -> list[Tensor]:
    """Triton leaves the batch axis out, and writes an open size as -1."""
    return [
        Tensor(
            name=tensor.name,
            shape=tuple(size if isinstance(size, int) else -1 for size in tensor.shape[1:]),
            dtype=np.dtype(tensor.dtype).type,
        )
        for tensor in tensors
    ]


class Endpoint:
    """Fills each batch up to one of a few sizes, so that no request meets one that is not tuned."""

    def __init__(self, model: ci8.Model, largest: int):
        self.model, fixed = model, model.inputs[0].shape[0]
        powers = [2**power for power in range(largest.bit_length()) if 2**power < largest]
        self.sizes = [fixed] if isinstance(fixed, int) else [*powers, largest]

    def warm_up(self) -> None:
        for size in self.sizes:
            self.model(*(np.zeros((size, *one.shape[1:]), one.dtype) for one in self.model.inputs))
            self.model.wait_for_tuning()

    @batch
    def infer(self, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        count = len(next(iter(inputs.values())))
        size = next(size for size in self.sizes if size >= count)
        if size > count:
            inputs = {name: np.resize(x, (size, *x.shape[1:])) for name, x in inputs.items()}
        results = self.model(**inputs)
        if isinstance(results, np.ndarray):
            results = [results]
        elif isinstance(results, dict):  # as a PyTorch module may give them
            results = results.values()
        return {one.name: x[:count] for one, x in zip(self.model.outputs, results, strict=True)}


def serve(endpoint: Endpoint, arguments: argparse.Namespace) -> None:
    listening = TritonConfig(
        http_address=arguments.address,
        http_port=arguments.port,
        allow_grpc=False,
        allow_metrics=False,
    )
    batching = DynamicBatcher(max_queue_delay_microseconds=arguments.wait_us)
    with Triton(config=listening) as triton:
        triton.bind(
            model_name=arguments.library.stem,
            infer_func=[endpoint.infer] * CALLS_AT_ONCE,
            inputs=described(endpoint.model.inputs),
            outputs=described(endpoint.model.outputs),
            config=ModelConfig(max_batch_size=endpoint.sizes[-1], batcher=batching),
        )
        triton.serve()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("library", type=Path)
    parser.add_argument("--device", help="cuda, cuda:N, or cpu for the reference executor")
    parser.add_argument("--address", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000, help="for HTTP")
    parser.add_argument("--max-batch", type=int, default=64)
    parser.add_argument("--wait-us", type=int, default=500, help="for a batch to fill")
    arguments = parser.parse_args()

    model = ci8.load(arguments.library, device=arguments.device)
    if any(isinstance(size, str) for one in model.inputs for size in one.shape[1:]):
        parser.error("only the batch may be open: compile the model with --input-shape")
    endpoint = Endpoint(model, arguments.max_batch)
    endpoint.warm_up()

    # Triton looks for libpython only on this path.
    folders = os.environ.get("LD_LIBRARY_PATH"), sysconfig.get_config_var("LIBDIR")
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    for starts_left in reversed(range(STARTS)):
        try:
            return serve(endpoint, arguments)
        except InferenceServerException as error:
            if not starts_left or "ConnectionRefusedError" not in str(error):
                raise


if __name__ == "__main__":
    main()
