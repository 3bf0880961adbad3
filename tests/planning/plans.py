"""Running `gptoss plan`, and reading what it prints."""

import json
import re

from tests.support.runs import command

GIB = 2**30


def plan(*arguments):
    result = command("plan", list(arguments))
    assert result["error"] is None, result["error"]
    return result["out"]


def figures(folder, *arguments):
    """Return each stage's entry in the file that `out=` writes."""
    path = folder / "plan.json"
    plan(*arguments, f"out={path}")
    return json.loads(path.read_text())["stages"]


def rows(out, label):
    """The cells of that row, in each table."""
    return [re.split(r"\s{2,}", line) for line in re.findall(rf"^\s+{re.escape(label)}\s{{2,}}(.*)$", out, re.M)]


def overrides_in(text):
    return re.search(r"parallel\.zero_stage=.*", text)[0].split()
