"""Fails if a folder of src/ includes one that is not below it."""

import re
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src"
ORDER = (
    "bindings > engine > tuner > tactics > jit > cudnn reference > cuda program kernels > support"
)
DEPTH = {name: depth for depth, level in enumerate(ORDER.split(">")) for name in level.split()}

faults = []
for path in sorted(SOURCE.rglob("*.*")):
    folder = path.relative_to(SOURCE).parts[0]
    for other in re.findall(r'^#include "(\w+)/', path.read_text("utf-8"), re.MULTILINE):
        if other != folder and DEPTH[other] <= DEPTH[folder]:
            faults.append(f"{path} includes {other}/, against the order {ORDER}")
sys.exit("\n".join(faults) or None)
