"""Runs libFuzzer on each parser, under ASan and UBSan. What it learns stays in build/fuzz."""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fuzz.seeds import ROOT, TARGETS

FOLDER = ROOT / "build" / "fuzz"


def fuzz(target, seconds):
    corpus = FOLDER / target
    corpus.mkdir(parents=True, exist_ok=True)
    log = corpus.with_suffix(".log")
    with tempfile.TemporaryDirectory() as scratch, log.open("w") as output:
        for number, seed in enumerate(TARGETS[target](Path(scratch))):
            (corpus / f"seed-{number}").write_bytes(seed)
        command = [ROOT / "build/sanitize/bitlathe_fuzzer", corpus, f"-artifact_prefix={corpus}-"]
        command += ["-timeout=10", "-malloc_limit_mb=1000", "-rss_limit_mb=3000", "-max_len=16384"]
        command.append(f"-max_total_time={seconds}" if seconds else "-runs=0")
        # The protobuf library is built without the notes that ASan keeps on its lists.
        settings = {"BITLATHE_FUZZ_TARGET": target, "ASAN_OPTIONS": "detect_container_overflow=0"}
        settings["BITLATHE_FUZZ_CHECKPOINTS"] = scratch
        status = subprocess.run(command, stderr=output, env=os.environ | settings).returncode
    lines = log.read_text(errors="replace").splitlines()
    print(f"{target}:", *lines[-60 if status else -1 :], sep="\n  " if status else " ", flush=True)
    return status == 0


parser = argparse.ArgumentParser(prog="./dev fuzz", description=__doc__)
parser.add_argument("targets", nargs="*", choices=list(TARGETS), help="default: all")
parser.add_argument("--seconds", type=int, default=600, help="for each; 0 replays the known inputs")
parser.add_argument("--jobs", type=int, default=os.cpu_count())
options = parser.parse_args()
with ThreadPoolExecutor(options.jobs) as pool:
    passed = list(pool.map(lambda name: fuzz(name, options.seconds), options.targets or TARGETS))
sys.exit(not all(passed))
