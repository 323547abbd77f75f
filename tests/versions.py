"""Run the tests on each supported torch, each in a virtual environment of its own.

python tests/versions.py                        # 2.11, 2.13, 2.14 and the newest
python tests/versions.py 2.12 2.15 -- -k masks  # any releases, with arguments for pytest
"""

import argparse
import dataclasses
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_DESCRIBE = """
import importlib.metadata as m, importlib.util as u, torch
triton = "Triton " + m.version("triton") if u.find_spec("triton") else "no Triton"
print(f"torch {torch.__version__}, {triton}")
"""


@dataclasses.dataclass(frozen=True)
class Version:
    pins: tuple[str, ...]
    without: tuple[str, ...] = ()
    upgrade: bool = False


VERSIONS = {
    "2.11": Version(("torch==2.11.*", "triton==3.6.*; sys_platform == 'linux'")),
    # The usual torchvision wheel does not import beside a CPU build, and timm needs it.
    "2.13": Version(("torch==2.13.0",), without=("triton", "torchvision", "timm")),
    "2.14": Version(("torch==2.14.*",)),
    "newest": Version(("torch",), upgrade=True),
}
_RELEASE = re.compile(r"\d+\.\d+")


def requirements(version: Version) -> list[str]:
    """What amp_fx and its tests need, with the extras that name each other spelled out."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pending, found = [*project["dependencies"], "amp_fx[test]"], []
    for requirement in pending:
        if own := re.fullmatch(r"amp_fx\[(.*)\]", requirement):
            for extra in own[1].split(","):
                pending += project["optional-dependencies"][extra.strip()]
        elif re.split(r"[^\w-]", requirement)[0] not in version.without:
            found.append(requirement)
    return [*version.pins, *found]


def prepare(version: Version, folder: Path) -> Path:
    """Make or update an environment, and return its Python."""
    python = folder / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pip = [python, "-m", "pip", "--quiet"]
    upgrade = ["--upgrade"] * version.upgrade
    subprocess.run([*pip, "install", *upgrade, *requirements(version)], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--editable", ROOT], check=True)
    if version.without:  # a CUDA build of torch brings Triton along
        subprocess.run([*pip, "--quiet", "uninstall", "--yes", *version.without], check=True)
    return python


def main(arguments: list[str]) -> int:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="VERSION", help="such as 2.14, or newest")
    parser.add_argument(
        "--folder", type=Path, default=ROOT / ".venv-versions", help="holds the environments"
    )
    given = parser.parse_args(arguments[:end])
    for name in given.names:
        if name not in VERSIONS and not _RELEASE.fullmatch(name):
            parser.error(f"unknown version {name!r}. Give a release, such as 2.14, or newest.")

    outcomes, passed = [], True
    for name in given.names or VERSIONS:
        folder = given.folder.resolve() / f"venv{name.replace('.', '')}"
        try:
            python = prepare(VERSIONS.get(name, Version((f"torch=={name}.*",))), folder)
            found = subprocess.check_output([python, "-c", _DESCRIBE], text=True).strip()
        except subprocess.CalledProcessError:
            outcomes.append(f"{name}: could not be installed")
            passed = False
            continue
        print(f"{name}: {found}", flush=True)
        status = subprocess.run(
            [python, "-m", "pytest", *arguments[end + 1 :]], cwd=ROOT
        ).returncode
        outcomes.append(f"{name}: {'failed' if status else 'passed'} on {found}")
        passed = passed and not status
    print(*outcomes, sep="\n")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
