#!/usr/bin/env python3
"""Runs a command that uses the GPU, and says which kernels the time of its last steps went to.

    python3 tools/kernel_trace.py dalsegno bench --shape qwen3-8b --device cuda --cases decode

Kernels overlap, so each is charged from the end of the one before to its own end. Time in which none runs is listed as
`idle`, and tracing makes that longer. This needs a C compiler and CUPTI, from the CUDA toolkit or from NVIDIA's wheels.
"""

import argparse
import os
import site
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

# A step ends with this kernel. So does a model drafter's, so run without one.
LAST = "sample"


class Launch(NamedTuple):
    name: str
    blocks: int
    start: int
    end: int


def build(folder: Path) -> Path:
    """Compiles the library that records launches."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    wheels = [Path(folder) / "nvidia/cu13" for folder in [*site.getsitepackages(), site.getusersitepackages()]]
    roots = [toolkit, toolkit / "extras/CUPTI", *wheels]
    cupti = next((path for root in roots for path in root.glob("lib*/libcupti.so.*")), None)
    if cupti is None:
        sys.exit("CUPTI was not found; set CUDA_HOME to the CUDA toolkit")
    library, source = folder / "kernel_trace.so", Path(__file__).with_suffix(".c")
    includes = [f"-I{root}/include" for root in [cupti.parent.parent, *roots]]
    command = ["cc", "-O2", "-shared", "-fPIC", *includes, str(source), str(cupti), f"-Wl,-rpath,{cupti.parent}"]
    subprocess.run([*command, "-o", str(library)], check=True)
    return library


def record(command: list[str]) -> list[Launch]:
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "trace"
        trace.touch()
        injection = {"CUDA_INJECTION64_PATH": str(build(Path(folder))), "KERNEL_TRACE": str(trace)}
        subprocess.run(command, env=os.environ | injection, check=True)
        lines = map(str.split, trace.read_text().splitlines())
        return sorted((Launch(name, *map(int, numbers)) for name, *numbers in lines), key=lambda launch: launch.start)


def steps(launches: list[Launch]) -> list[Counter[str]]:
    """The nanoseconds of each step, by kernel."""
    done: list[Counter[str]] = []
    step: Counter[str] = Counter()
    now = launches[0].start if launches else 0
    for launch in launches:
        step["idle"] += max(launch.start - now, 0)
        step[launch.name] += max(launch.end - max(launch.start, now), 0)
        now = max(now, launch.end)
        if launch.name == LAST:
            done.append(step)
            step = Counter()
    return done


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100, help="how many to take the median of")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if options.steps < 1 or not options.command:
        parser.error("it needs a command, and at least one step")
    last = steps(record(options.command))[-options.steps :]
    if not last:
        sys.exit("the command ran no step on a GPU")
    medians = {name: statistics.median(step[name] for step in last) / 1e3 for name in set[str]().union(*last)}
    print(f"\nmicroseconds in a step, the median of {len(last)}")
    for name, time in [*sorted(medians.items()), ("all", sum(medians.values()))]:
        print(f"{name:<20}{time:>10.1f}")


if __name__ == "__main__":
    main()
