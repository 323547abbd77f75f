"""Draw the speed-ups in the JSON files of benchmarks/models.py, as an SVG bar chart."""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


def label(report: dict) -> str:
    return "freezing on for both" if report["settings"]["freezing"] else "default options"


def draw(reports: list[dict], path: Path) -> None:
    names = list(reports[0]["workloads"])
    figure = Figure((7.5, 4.2), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(reports)
    for number, report in enumerate(reports):
        ratios = {
            names.index(name): min(
                r["median"] for n, r in each["speedup_over"].items() if n != "openvino"
            )
            for name, each in report["workloads"].items()
        }
        places = [row - 0.4 + height * (number + 0.5) for row in ratios]
        bars = axes.barh(places, list(ratios.values()), height, label=label(report))
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    hardware = reports[0]["hardware"]
    axes.set_xlabel(
        f"speed-up over the fastest stock set-up ({hardware['gpu'] or hardware['target']}, "
        f"{hardware['threads']} threads)"
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "amp_fx"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, default=Path("speed.svg"))
    arguments = parser.parse_args()
    draw([json.loads(path.read_text()) for path in arguments.reports], arguments.out)
