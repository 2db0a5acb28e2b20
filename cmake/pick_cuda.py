"""Prints the extra that suits this machine: cu12 for an older driver or card, and else cu13."""

import ctypes

_COMPUTE_CAPABILITY = 75, 76  # the attributes for its two parts
_OLDEST_OF_CUDA_13 = 7, 5


def needs_cuda_12() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        driver[function](ctypes.byref(answer), *arguments)
        return answer.value

    driver.cuInit(0)
    cards = [
        tuple(ask("cuDeviceGetAttribute", part, ordinal) for part in _COMPUTE_CAPABILITY)
        for ordinal in range(ask("cuDeviceGetCount"))
    ]
    return 0 < ask("cuDriverGetVersion") < 13000 or any(card < _OLDEST_OF_CUDA_13 for card in cards)


print("cu12" if needs_cuda_12() else "cu13")
