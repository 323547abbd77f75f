"""Print docs/ops.md from the policy tables."""

import textwrap

from amp_fx import Role
from amp_fx.policy import data, tables

print("# Op reference\n\nGenerated from the tables in `amp_fx/policy/data/` by `make docs`.")
for name in ("default", *tables.AUTOCAST_TABLES):
    file = data.read(name)
    print(f"\n## {name}")
    if "extends" in file:
        print(f"\nAs `{file['extends']}`, with these changes.")
    for heading in (*Role, "without"):
        if heading in file:
            line = f"**{heading}:** " + ", ".join(f"`{op}`" for op in file[heading])
            print("\n" + textwrap.fill(line, 100))
    for op, (major, minor) in file.get("since", {}).items():
        print(f"\n`{op}` is listed from torch {major}.{minor} on.")
