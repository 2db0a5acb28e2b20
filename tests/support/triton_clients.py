"""Sends x.npy to a Triton server from many clients at once, and saves what they get in y.npz.

It runs as a program, since Triton's packages want an older numpy. Its argument is the port.
It prints the answer to one more request, which has the wrong shape.
"""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from tritonclient import http
from tritonclient.utils import InferenceServerException

URL = f"127.0.0.1:{sys.argv[1]}"
PIXELS = np.load("x.npy")
TOGETHER = threading.Barrier(len(PIXELS) + 1)


def wait_until_ready():
    for _ in range(600):
        try:
            if http.InferenceServerClient(URL).is_model_ready("model"):
                return
        except OSError:
            pass
        time.sleep(0.2)
    sys.exit("the server did not start")


def ask(pixels):
    client = http.InferenceServerClient(URL)
    image = http.InferInput("image", pixels.shape, "UINT8").set_data_from_numpy(pixels)
    TOGETHER.wait(60)
    try:
        return client.infer("model", [image])
    except InferenceServerException as error:
        return error.message()


wait_until_ready()
requests = [photo[None] for photo in PIXELS]
with ThreadPoolExecutor(TOGETHER.parties) as pool:
    error, *answers = pool.map(ask, [PIXELS[:1, 1:], *requests])
outputs = {name: [one.as_numpy(name)[0] for one in answers] for name in ("scores", "share")}
np.savez("y.npz", **outputs)
print(error)
