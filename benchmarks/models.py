"""Checks and times quantized networks beside the same networks in fp16 under torch.compile.

Needs PyTorch and torchvision, and for some rows timm, transformers, ultralytics, torchao or
TensorFlow.

Each seeded network is quantized by a real producer and compiled with a symbolic batch. All its
convolutions must be offloaded, and it must agree with the producer's runtime. Both sides start
from float32 images on the device. The peers warm up first, then ours do, and then they take
turns of back-to-back calls while all else is idle. A time is the median turn, and the timed
calls' results are checked too. The exit status says whether every check passed.
"""

import argparse
import itertools
import json
import os
import sys
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from harness.timing import take_turns
from model_table.rows import CHECKED_IMAGES, ROWS, Row
from model_table.table import Results, failures, render
from model_table.workers import Worker, WorkerError

os.environ.setdefault("TVM_FFI_DISABLE_TORCH_C_DLPACK", "1")

# torch.compile takes longest on these, so they start first and get several compilers.
SLOW_NETWORKS = (
    *("segformer_b0", "yolo11n", "mobilevit_s", "swin_t", "yolov8n", "convnext_t"),
    *("densenet121", "inception_v3", "efficientnet_b0", "mobilenet_v3_large"),
)


class Run:
    def __init__(self, arguments: argparse.Namespace, rows: list[Row], folder: Path):
        self.arguments, self.rows, self.folder = arguments, rows, folder
        self.results: Results = {row.name: {b: {} for b in arguments.batch} for row in rows}
        self.started = time.monotonic()
        self.workers: list[Worker] = []
        # By the row's name or the network's, and the batch.
        self.ours: dict[tuple[str, int], Future] = {}
        self.peers: dict[tuple[str, int], Future] = {}

    def log(self, text: str) -> None:
        print(f"{time.monotonic() - self.started:6.1f} s  {text}", file=sys.stderr, flush=True)

    def save(self) -> None:
        if self.arguments.json:
            self.arguments.json.write_text(json.dumps(self.results))

    def start(self, label: str, maker: str, *arguments: object, **environment: str) -> tuple:
        """The worker once it is ready, and its facts."""
        begun = time.monotonic()
        seconds = self.started + self.arguments.warm_seconds - begun
        if seconds <= 0:
            raise WorkerError("it ran out of time")
        worker = Worker(maker, *arguments, OMP_NUM_THREADS="2", **environment)
        self.workers.append(worker)
        facts = worker.answer(seconds)
        self.log(f"{label} took {time.monotonic() - begun:.0f} s")
        return worker, facts

    def produce(self, row: Row) -> None:
        if not (self.folder / f"{row.name}.npz").exists():
            job = f"producing {row.name}", "producers.produce", row, self.folder
            worker, _ = self.start(*job, CUDA_VISIBLE_DEVICES="")
            worker.stop()

    def warm_ours(self, row: Row, batch: int, produced: Future) -> tuple:
        produced.result()
        label, device = f"{row.name}, batch {batch}", self.arguments.device
        worker, facts = self.start(label, "ours.Ours", row, self.folder, batch, device)
        if device == "cpu":
            worker.stop()
        return worker, facts

    def warm_peer(self, row: Row, batch: int) -> tuple:
        return self.start(
            f"fp16 {row.network}, batch {batch}",
            *("peer.Peer", row, self.folder, batch, self.arguments.device),
            self.arguments.peer_modes,
            TORCHINDUCTOR_CACHE_DIR=str(self.folder / "inductor"),
            TORCHINDUCTOR_COMPILE_THREADS="4" if row.network in SLOW_NETWORKS else "1",
        )

    def warm(self, with_peers: bool) -> None:
        batches, by_network = self.arguments.batch, {row.network: row for row in self.rows}
        slow = [by_network[name] for name in SLOW_NETWORKS if name in by_network]
        rows = [*slow, *(row for row in self.rows if row not in slow)]
        networks = {row.network: row for row in rows} if with_peers else {}
        with ThreadPoolExecutor(self.arguments.jobs) as pool:
            try:
                for (network, row), batch in itertools.product(networks.items(), batches):
                    self.peers[network, batch] = pool.submit(self.warm_peer, row, batch)
                produced = {row: pool.submit(self.produce, row) for row in rows}
                # Our tuner keeps the GPU busy, which would spoil the peers' choice of kernels.
                wait(self.peers.values())
                for row, batch in itertools.product(rows, batches):
                    job = pool.submit(self.warm_ours, row, batch, produced[row])
                    self.ours[row.name, batch] = job
                pool.shutdown()
            except KeyboardInterrupt:
                pool.shutdown(wait=False, cancel_futures=True)
                self.stop()
                raise

    def collect(self, job: Future, results: list[dict], side: str) -> Worker | None:
        """Notes the job's facts, or its error, in each of `results`."""
        error = job.exception()
        for result in results:
            if error:
                result.setdefault("errors", []).append(f"{side}: {error}")
            else:
                result.update(job.result()[1])
        return None if error else job.result()[0]

    def measure(self, network: str, batch: int) -> None:
        """A network's rows share their peer, and take turns with it."""
        results = {r.name: self.results[r.name][batch] for r in self.rows if r.network == network}
        workers = {n: self.collect(self.ours[n, batch], [results[n]], "ours") for n in results}
        if (network, batch) in self.peers:
            workers[""] = self.collect(self.peers[network, batch], [*results.values()], "peer")
        if self.arguments.device == "cpu":
            return

        def results_of(name: str) -> list[dict]:
            return [results[name]] if name else [*results.values()]

        def drop(name: str, error: Exception) -> None:
            for result in results_of(name):
                result.setdefault("errors", []).append(f"timing: {error}")

        times = take_turns({name: w.milliseconds for name, w in workers.items() if w}, drop)
        for name, milliseconds in times.items():
            try:
                facts = {"ours" if name else "peer": milliseconds, **workers[name].conclude()}
            except WorkerError as error:
                drop(name, error)
                continue
            for result in results_of(name):
                result.update(facts)
        for name, result in results.items():
            self.log(f"{name}, batch {batch}: {result.get('ours')} ms, fp16 {result.get('peer')}")

    def stop(self) -> None:
        for worker in self.workers:
            worker.stop()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, names = parser.add_argument, [row.name for row in ROWS]
    add("--models", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    add("--batch", type=int, nargs="+", help="default: 1 and 32")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu checks, and times nothing")
    add("--work", type=Path, help="a folder to keep and reuse models and torch.compile's cache in")
    add("--prepare", action="store_true", help="only make the models, which needs no GPU")
    add("--no-peer", action="store_true", help="time only ours")
    modes = ["default", "max-autotune"]
    add("--peer-modes", nargs="+", choices=modes, default=modes, help="the faster one counts")
    add("--jobs", type=int, default=os.cpu_count(), help="how many processes warm up at once")
    add("--warm-seconds", type=float, default=7200, help="time what is ready after this long")
    add("--json", type=Path, help="also write everything here, profiles included")
    arguments = parser.parse_args()
    arguments.batch = arguments.batch or (
        [1, 32] if arguments.device == "cuda" else [CHECKED_IMAGES]
    )
    return arguments


def main() -> int:
    arguments = parse_arguments()
    rows, timed = [row for row in ROWS if row.name in arguments.models], arguments.device == "cuda"
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.work or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        run = Run(arguments, rows, folder)
        try:
            if arguments.prepare:
                with ThreadPoolExecutor(arguments.jobs) as pool:
                    list(pool.map(run.produce, rows))
                return 0
            run.warm(with_peers=timed and not arguments.no_peer)
            for network in dict.fromkeys(row.network for row in rows):
                for batch in arguments.batch:
                    run.measure(network, batch)
                    run.save()
        finally:
            run.stop()
    print(render(run.results, arguments.batch if timed else []))
    return bool(failures(run.results))


if __name__ == "__main__":
    sys.exit(main())
