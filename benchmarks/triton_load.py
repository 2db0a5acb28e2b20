"""Times examples/triton_server.py under load, beside the same library with no server.

    python benchmarks/triton_load.py resnet50_pixels.so

Run it in the server's environment, on a library that takes pixels. Each client sends its next
request when the last is answered, and every answer must be the bare model's.
"""

import argparse
import multiprocessing
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np

SERVER = Path(__file__).parents[1] / "examples" / "triton_server.py"
PROCESSES = 8  # of clients, since one Python process cannot keep the server busy
# Clients, and the photos in each request.
LOADS = (1, 1), (32, 1), (16, 16)


def latencies(ask: Callable[[], np.ndarray], expected: np.ndarray, until: float) -> list[float]:
    times = []
    while (start := time.monotonic()) < until:
        answer = ask()
        times.append(time.monotonic() - start)
        if not np.array_equal(answer, expected):
            raise RuntimeError("an answer is not the bare model's")
    return times


def clients(
    count: int, url: str, names: list[str], pixels: np.ndarray, expected: np.ndarray, until: float
) -> list[float]:
    from tritonclient import http

    model, source, result = names

    def one(_: int) -> list[float]:
        client = http.InferenceServerClient(url)
        image = http.InferInput(source, pixels.shape, "UINT8").set_data_from_numpy(pixels)
        return latencies(lambda: client.infer(model, [image]).as_numpy(result), expected, until)

    with ThreadPoolExecutor(count) as pool:
        return [latency for times in pool.map(one, range(count)) for latency in times]


def await_server(server: subprocess.Popen, url: str, model: str) -> None:
    from tritonclient import http

    while server.poll() is None:
        try:
            if http.InferenceServerClient(url).is_model_ready(model):
                return
        except OSError:
            time.sleep(0.2)
    sys.exit("the server did not start")


def report(row: str, photos: int, times: list[float], seconds: float) -> None:
    median, tail = 1e3 * np.percentile(times, [50, 99])
    print(
        f"| {row} | {photos} | {len(times) * photos / seconds:,.0f} | {median:.2f} | {tail:.2f} |"
    )


def main() -> None:
    import tvm_cudnn_int8 as ci8

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("library", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--port", default="8000")
    parser.add_argument("--seconds", type=float, default=5, help="for each row")
    arguments = parser.parse_args()
    seconds, url = arguments.seconds, f"127.0.0.1:{arguments.port}"
    with ci8.options(tuning="wait"):
        model = ci8.load(arguments.library, device=arguments.device)
    names = [arguments.library.stem, model.inputs[0].name, model.outputs[0].name]
    random = np.random.default_rng(0)
    pixels = {
        n: random.integers(0, 256, (n, *model.inputs[0].shape[1:]), np.uint8) for _, n in LOADS
    }
    expected = {n: model(x) for n, x in pixels.items()}

    print("| | Photos a request | Photos a second | Median, ms | p99, ms |\n|---|---|---|---|---|")
    for n, x in pixels.items():
        times = latencies(lambda x=x: model(x), expected[n], time.monotonic() + seconds)
        report("No server, one thread", n, times, seconds)
    command = sys.executable, SERVER, arguments.library, "--device", arguments.device
    with (
        subprocess.Popen([*command, "--port", arguments.port], stdout=sys.stderr) as server,
        ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn")) as pool,
    ):
        try:
            await_server(server, url, names[0])

            def load(count: int, n: int, seconds: float) -> list[float]:
                shares = map(len, np.array_split(range(count), min(count, PROCESSES)))
                task = url, names, pixels[n], expected[n], time.monotonic() + seconds
                jobs = [pool.submit(clients, share, *task) for share in shares]
                return [latency for job in jobs for latency in job.result()]

            load(PROCESSES, 1, 1)  # starts the processes
            for count, n in LOADS:
                report(f"Triton, clients: {count}", n, load(count, n, seconds), seconds)
        finally:
            server.send_signal(signal.SIGINT)


if __name__ == "__main__":
    main()
