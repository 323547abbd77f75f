"""Run the tests that use a GPU. Each failure is printed and recorded as it happens."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import pytest

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks import common

ROOT = Path(__file__).resolve().parents[1]
SLOWEST = ROOT / "tests/gpu/test_on_gpu.py"
KERNELS = [
    ROOT / f"tests/triton_kernels/test_{name}.py"
    for name in ("attention", "fp8", "norms", "saturated_rows")
]


class Recorder:
    """A pytest plugin. pytest's own summary comes last, so a run that is killed has none."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.results: dict[str, Any] = {"passed": 0, "skipped": 0, "failed": {}, "unfinished": []}

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.results["unfinished"].append(nodeid)
        common.write_json(self.path, self.results)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self.pytest_collectreport(report)
        elif report.skipped or report.when == "call":
            self.results[report.outcome] += 1

    def pytest_collectreport(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        if report.failed:
            print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)
            self.results["failed"][report.nodeid] = report.longreprtext[-2000:]
            common.write_json(self.path, self.results)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self.results["unfinished"].remove(nodeid)
        common.write_json(self.path, self.results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=common.output_path, help="where to write the results")
    parser.add_argument("--only", nargs="+", metavar="PATH", help="the files to run")
    parser.add_argument("--dry-run", action="store_true", help="only the tests that need a GPU")
    arguments = parser.parse_args()
    others = sorted(set(SLOWEST.parent.glob("test_*.py")) - {SLOWEST})
    chosen = arguments.only or ([SLOWEST] if arguments.dry_run else [SLOWEST, *KERNELS, *others])
    options = ["-q", "-rfEs", "--tb=short", "--durations=5"]
    if not arguments.dry_run and not common.missing(["xdist"]):
        # By default, one worker would get a whole run of neighbouring slow tests.
        options += ["-n", "auto", "--maxprocesses=12", "--maxschedchunk=1"]
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    return pytest.main([*options, *map(str, chosen)], plugins=[Recorder(arguments.json)])


if __name__ == "__main__":
    sys.exit(main())
