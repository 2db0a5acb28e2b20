"""Results as a Markdown table."""

import statistics

from .rows import ROWS

# By row, then by batch: the check's facts, "ours" and "peer" in milliseconds, and any "errors".
Results = dict[str, dict[int, dict]]
_ASYMMETRIC = ("resnet50_default", "resnet50_uint8")


def failures(results: Results) -> list[str]:
    found = []
    for name, batches in results.items():
        for batch, result in batches.items():
            problems = list(result.get("errors", ()))
            if result.get("convs_offloaded") != result.get("convs_total"):
                problems.append("a convolution is not offloaded")
            if result.get("declined"):
                problems.append("an op is left to TVM")
            if result.get("agrees") is False:
                problems.append("it does not agree with its producer")
            found += [f"{name}, batch {batch}: {problem}" for problem in problems]
    return found


def _speedup(result: dict) -> float | None:
    return result["peer"] / result["ours"] if {"peer", "ours"} <= result.keys() else None


def _checks(batches: dict[int, dict]) -> list[str]:
    checked = [result for result in batches.values() if "difference" in result]
    if not checked:
        return [""] * 4
    worst = max(checked, key=lambda result: result["difference"])
    return [
        "{convs_offloaded} of {convs_total}".format(**worst),
        str(worst["regions"]),
        f"{worst['difference']:.1%}",
        f"{worst['quantization_error']:.1%}",
    ]


def _times(result: dict) -> list[str]:
    times = [f"{result[side]:.3f}" if side in result else "" for side in ("ours", "peer")]
    return [*times, f"{speedup:.2f}" if (speedup := _speedup(result)) else ""]


def _means(results: dict[str, dict]) -> list[str]:
    """A network counts once, by its slowest producer. The real YOLO counts, not its look-alike."""
    groups: dict[str, dict[str, float]] = {"classic": {}, "recent": {}}
    for row in ROWS:
        if row.network != "yolo" and (speedup := _speedup(results.get(row.name, {}))):
            group = groups["recent" if row.producer == "ours" else "classic"]
            group[row.network] = min(speedup, group.get(row.network, speedup))
    return [
        f"geometric mean {statistics.geometric_mean(group.values()):.2f} "
        f"over {len(group)} {name} networks"
        for name, group in groups.items()
        if group
    ]


def render(results: Results, timed_batches: list[int]) -> str:
    header = ["Model", "Convolutions offloaded", "Regions", "From producer", "Producer from float"]
    for batch in timed_batches:
        header += [f"Batch {batch}, ms", "fp16, ms", "Times as fast"]
    table = [header, ["---"] * len(header)]
    for row in (row for row in ROWS if row.name in results):
        times = [cell for batch in timed_batches for cell in _times(results[row.name][batch])]
        table.append([row.title, *_checks(results[row.name]), *times])
    lines = [f"| {' | '.join(cells)} |" for cells in table] + [""]
    for batch in timed_batches:
        at_batch = {name: batches[batch] for name, batches in results.items()}
        lines += [f"Batch {batch}: {mean}" for mean in _means(at_batch)]
        ours = {name: result["ours"] for name, result in at_batch.items() if "ours" in result}
        for name in (name for name in _ASYMMETRIC if {name, "resnet50_symmetric"} <= ours.keys()):
            ratio = ours[name] / ours["resnet50_symmetric"]
            lines.append(f"Batch {batch}: {name} takes {ratio:.3f} of the symmetric one's time")
    return "\n".join([*lines, *failures(results)])
