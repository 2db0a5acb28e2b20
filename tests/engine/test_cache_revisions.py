"""The cache follows the code: upgrades, imports, and rejections that pass. On the fake driver."""

import functools
import json
import re
import zipfile
from types import SimpleNamespace

import pytest

from support.cache_files import digest, entries, plant, saved_outcomes
from support.fake_gpu import (
    CUDNN_FAILED,
    OUT_OF_MEMORY,
    ROOT,
    WORKSPACE,
    Rule,
    fake_process,
    installed_runtime,
    kernels,
    races,
    stages,
)
from support.make_released_cache import ARCHIVE
from tvm_cudnn_int8._tools.cache_files import export_cache, import_cache

pytestmark = pytest.mark.xdist_group("fake_gpu")
LAUNCHES = Rule().entry
FAST_MMA = Rule(subject="conv_mma", microseconds=1)
FAST_SPLIT_K = Rule(subject="conv_split_k", microseconds=5)
FAST_CUDNN = Rule(subject="cudnn engine", microseconds=1)
AMPERE = 1  # the device where cuDNN competes for int8 layers
DENSE = "t22"  # the program's last layer, which every int8 tactic can run


@functools.cache
def source_digest():
    (found,) = re.findall(rb"(?<=\0)[0-9a-f]{64}(?=\0)", installed_runtime().read_bytes())
    return found


def patched_runtime(folder, edited_file=None):
    """The runtime as a later build would be: its sources have another digest, and the first
    comment of one of its kernels' files differs."""
    binary = installed_runtime().read_bytes()
    binary = binary.replace(source_digest(), source_digest()[::-1])
    if edited_file:
        (path,) = (ROOT / "src").rglob(edited_file)
        text = path.read_bytes()
        assert text in binary, "the runtime is older than its sources"
        binary = binary.replace(text, text.replace(b"// ", b"///", 1))
    (folder / "runtime.so").write_bytes(binary)
    return folder / "runtime.so"


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """A release in which the mma kernel alone has changed."""
    with fake_process(patched_runtime(tmp_path_factory.mktemp("next"), "conv_mma.cu")) as host:
        yield host


def start(gpu, cache, *rules, batch=2, tactics=(), device=0):
    """What a process does that starts on this cache."""
    gpu.set_rules(
        Rule(subject="KERNEL_NAME pointwise", microseconds=1), *rules
    )  # ends cuDNN's layers
    gpu.take_log()
    model = gpu.load(cache, tactics)
    assert gpu.run(model, 7, batch, device) == 7
    log, dense = gpu.take_log(), stages(gpu, model)[DENSE]
    return SimpleNamespace(
        raced=races(log),
        compiled=kernels(log, "nvrtcCompileProgram"),
        split_k_kernels=sum(e == "nvrtcCompileProgram" and "conv_split_k" in s for e, s in log),
        launched=kernels(log, LAUNCHES),
        fused=len(stages(gpu, model)["t8"]["layers"]) > 1,
        winner=dense["tactic"],
        candidates=dense["candidates"],
        signature=dense["signature"],
        environment=gpu.query(model, "profile")[0]["environment"],
    )


def key_of(started, released=False):
    """The release named cuDNN in every key. Now only those do where it competes."""
    names_cudnn = released or "sm_90" not in started.environment
    gpu = started.environment if names_cudnn else started.environment.partition(" cuDNN")[0]
    return f"choice {gpu}\nbatch 2\n{started.signature}\n"


def rewrite_choice(cache, started, edit):
    """Edits the dense layer's outcomes, in the entry of this runtime and in the bare one."""
    bare = key_of(started)
    for key in (bare, f"{bare}\nrevision {source_digest().decode()} NVRTC 13.0"):
        saved = (cache / "v1" / digest(key.encode())).read_bytes().partition(b"\n")[2]
        plant(cache, key, json.dumps(edit(json.loads(saved))).encode()).chmod(0o600)


def let_time_pass(cache, started, seconds):
    def earlier(outcome):
        return {**outcome, "retry_at": outcome.get("retry_at", 0) - seconds}

    rewrite_choice(cache, started, lambda outcomes: list(map(earlier, outcomes)))


def released_cache_in_place(cache):
    """With the modes that the released runtime gave its own files."""
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(cache)
    (cache / "v1").chmod(0o700)
    for path in entries(cache):
        path.chmod(0o600)


def test_second_start_times_compiles_and_writes_nothing(gpu, tmp_path):
    first = start(gpu, tmp_path, FAST_SPLIT_K)
    before = entries(tmp_path)
    second = start(gpu, tmp_path, FAST_MMA)
    assert first.raced and first.compiled and first.winner == "split_k"
    assert not second.raced and not second.compiled and second.candidates == first.candidates
    assert entries(tmp_path) == before


def test_upgrade_races_the_changed_kernel_against_the_winner_alone(gpu, upgraded, tmp_path):
    old = start(gpu, tmp_path, FAST_SPLIT_K)
    new = start(upgraded, tmp_path, FAST_SPLIT_K, FAST_MMA)
    assert (old.winner, new.winner) == ("split_k", "mma")
    assert new.compiled == {"conv_mma"}
    assert "conv_wgmma" in old.launched - new.launched
    assert len(new.candidates) == len(old.candidates)

    # The two releases share the cache from now on, and neither undoes the other's work.
    for host, winner in ((gpu, "split_k"), (upgraded, "mma")):
        again = start(host, tmp_path)
        assert not again.raced and again.winner == winner


def test_upgrade_that_changes_no_kernel_races_nothing(gpu, tmp_path):
    start(gpu, tmp_path / "cache", FAST_SPLIT_K)
    with fake_process(patched_runtime(tmp_path)) as later:
        new = start(later, tmp_path / "cache", FAST_MMA)
    assert not new.raced and not new.compiled and new.winner == "split_k"


def test_change_to_a_header_reaches_the_kernels_that_include_it(gpu, tmp_path):
    start(gpu, tmp_path / "cache")
    with fake_process(patched_runtime(tmp_path, "conv.cuh")) as later:
        new = start(later, tmp_path / "cache")
    assert {"conv_mma", "conv_wgmma", "stem"} <= new.compiled and "pointwise" not in new.compiled


def test_upgrade_races_a_new_tactic_and_forgets_a_removed_one(gpu, upgraded, tmp_path):
    def rename(outcome):
        return {**outcome, "tactic": outcome["tactic"].replace("wgmma", "removed")}

    old = start(gpu, tmp_path)
    rewrite_choice(tmp_path, old, lambda outcomes: list(map(rename, outcomes)))
    new = start(upgraded, tmp_path, Rule(subject="conv_wgmma", microseconds=1))
    assert new.winner == "wgmma" and "removed" not in {c["tactic"] for c in new.candidates}


def test_winner_that_an_upgrade_broke_gives_way_to_the_runner_up(gpu, upgraded, tmp_path):
    assert start(gpu, tmp_path, FAST_MMA, FAST_SPLIT_K).winner == "mma"
    new = start(upgraded, tmp_path, FAST_SPLIT_K, Rule(subject="conv_mma", wrong=True))
    assert new.winner == "split_k"


def test_upgrade_reaches_a_batch_size_that_borrowed_its_winner(gpu, upgraded, tmp_path):
    start(gpu, tmp_path, FAST_SPLIT_K, batch=8)
    assert len(start(gpu, tmp_path, batch=7).candidates) == 1
    assert start(upgraded, tmp_path, FAST_SPLIT_K, FAST_MMA, batch=7).winner == "mma"


def test_released_cache_starts_warm_once_imported(gpu, tmp_path):
    import_cache(ARCHIVE, tmp_path)
    for _ in range(2):
        started = start(gpu, tmp_path, FAST_MMA)
        assert not started.raced and started.winner == "split_k"
    assert not started.compiled


def test_released_cache_in_place_races_only_its_best_and_once(gpu, tmp_path):
    cold = start(gpu, tmp_path / "cold")
    released_cache_in_place(tmp_path)
    first, second = start(gpu, tmp_path, FAST_MMA), start(gpu, tmp_path)
    assert first.winner == second.winner == "mma"
    assert first.raced and not second.raced
    assert first.split_k_kernels == 2 * 3 < cold.split_k_kernels  # two for each convolution
    assert len(first.candidates) == len(cold.candidates)


def test_every_candidate_that_the_release_saved_still_builds(gpu, tmp_path):
    import_cache(ARCHIVE, tmp_path)
    first = start(gpu, tmp_path)
    for outcome in (outcome for outcome in first.candidates if not outcome["rejection"]):
        cache = tmp_path / "each" / digest(repr(outcome).encode())
        import_cache(ARCHIVE, cache)
        plant(cache, key_of(first, released=True), json.dumps([outcome]).encode())
        started = start(gpu, cache)
        assert not started.raced and started.candidates == [outcome]


@pytest.mark.parametrize("kind", ["imported", "read-only", "own"])
def test_fusion_that_the_release_lacked_is_raced_only_in_a_cache_of_our_own(
    gpu, upgraded, tmp_path, kind
):
    released_cache_in_place(tmp_path)
    fused = [path for path in entries(tmp_path) if b'"tactic":"stem"' in path.read_bytes()]
    for path in entries(tmp_path):
        if path in fused and b'"tactic":"direct"' not in path.read_bytes():
            path.unlink()
        elif kind == "imported":
            path.chmod(0o644)
    (tmp_path / "v1").chmod(0o500 if kind == "read-only" else 0o700)
    first, second = start(gpu, tmp_path), start(gpu, tmp_path)
    assert (first.raced, first.fused) == (kind == "own", kind == "own") and not second.raced
    assert start(upgraded, tmp_path).fused == (kind != "read-only")


@pytest.mark.parametrize("writer", ["released", "previous"])
def test_read_only_cache_starts_warm_every_time(gpu, upgraded, tmp_path, writer):
    if writer == "released":
        released_cache_in_place(tmp_path)
    else:
        start(gpu, tmp_path, FAST_SPLIT_K)
    before = entries(tmp_path)
    (tmp_path / "v1").chmod(0o500)
    for _ in range(2):
        started = start(upgraded, tmp_path, FAST_MMA)
        assert not started.raced and started.winner == "split_k"
    assert entries(tmp_path) == before


def test_imported_cache_starts_warm_and_follows_the_next_upgrade(gpu, upgraded, tmp_path):
    start(gpu, tmp_path / "old", FAST_SPLIT_K)
    export_cache(tmp_path / "old", tmp_path / "tuned.zip")
    import_cache(tmp_path / "tuned.zip", tmp_path)
    imported = entries(tmp_path)
    warm = start(gpu, tmp_path, FAST_MMA)
    assert not warm.raced and not warm.compiled and entries(tmp_path) == imported
    assert start(upgraded, tmp_path, FAST_SPLIT_K, FAST_MMA).winner == "mma"
    assert all(path.stat().st_mode & 0o004 for path in imported), "other users lost an entry"


@pytest.mark.parametrize("entry", ["cudnnBackendFinalize", "cudnnBackendExecute"])
def test_failure_is_retried_after_a_wait_that_grows(gpu, tmp_path, entry):
    again = functools.partial(start, gpu, tmp_path, device=AMPERE)
    failing = Rule(entry, error=CUDNN_FAILED)
    first = again(failing)
    assert first.winner != "cudnn" and not again(FAST_CUDNN).raced
    let_time_pass(tmp_path, first, 3600)
    assert again(failing).raced
    let_time_pass(tmp_path, first, 3600)
    assert not again(FAST_CUDNN).raced
    let_time_pass(tmp_path, first, 3600)
    assert again(FAST_CUDNN).winner == "cudnn"
    let_time_pass(tmp_path, first, 10**8)
    assert not again().raced


@pytest.mark.parametrize("batch", [8, 7])
def test_workspace_that_did_not_fit_is_tried_at_the_next_start(gpu, tmp_path, batch):
    def best_engine(*rules, batch):
        fast = Rule(subject="cudnn engine 1", microseconds=1)
        started = start(gpu, tmp_path, fast, *rules, batch=batch, tactics=["cudnn"])
        return started.candidates[0]["knobs"]["engine"]

    full = Rule("cuMemAlloc", WORKSPACE, error=OUT_OF_MEMORY)
    assert best_engine(full, batch=8) == 0
    if batch != 8:
        assert best_engine(full, batch=batch) == 0  # borrowed from 8
    assert best_engine(batch=batch) == 1


def test_wrong_candidate_stays_out_until_its_code_changes(gpu, upgraded, tmp_path):
    first = start(gpu, tmp_path, Rule(subject="conv_mma", microseconds=1, wrong=True))
    let_time_pass(tmp_path, first, 10**8)
    assert "mma" not in (first.winner, start(gpu, tmp_path, FAST_MMA).winner)
    assert not any("failures" in outcome for outcome in saved_outcomes(tmp_path))
    assert start(upgraded, tmp_path, FAST_MMA).winner == "mma"


def test_kernels_key_has_the_options_that_nvrtc_gets(gpu):
    keys = [kernel["cache_key"] for kernel in gpu.query(gpu.load(), "compile_kernels", 2, 90, 1)]
    gpu.take_log()
    gpu.run(gpu.load(tuning="off"), 1)
    sources = (source for entry, source in gpu.take_log() if entry == "nvrtcCompileProgram")
    (options,) = {source.rpartition("// options:")[2] for source in sources}
    assert "-arch=sm_90a" in options and keys and all(f"{options}\n" in key for key in keys)


@pytest.mark.parametrize(("version", "cause"), [(91300, "9.14 or later"), (None, "has no cudnn")])
def test_our_tactics_work_without_a_usable_cudnn(gpu, tmp_path, version, cause):
    on_ampere = functools.partial(start, device=AMPERE)
    with fake_process(cudnn=version) as host:
        first, second = on_ampere(host, tmp_path, FAST_MMA), on_ampere(host, tmp_path)
        assert on_ampere(host, tmp_path, FAST_MMA, tactics=["cudnn"]).winner == "mma"
        (note,) = host.standard_error().splitlines()
    assert first.winner == second.winner == "mma" and not second.raced
    assert "without cuDNN" in note and cause in note
    assert on_ampere(gpu, tmp_path, FAST_CUDNN).winner == "cudnn"  # once it is installed
