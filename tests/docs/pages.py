"""Reads the manual's pages: their code blocks, their commands, and the files that they tell the reader to write."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from tests.support.ranks import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
ONE_GPU_GUIDE = DOCS / "how-to/adapt-on-one-gpu.md"
RESHAPING_GUIDE = DOCS / "how-to/start-from-a-model.md"
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
TRAINING_SCRIPTS = ("local.sh", "torchrun.sh", "slurm.sh")


@dataclass
class Command:
    """A `gptoss` command of a page, however the page launches it."""

    name: str
    arguments: list[str]

    def value(self, key):
        """Return what the command sets `key` to, or None."""
        values = [argument.partition("=")[2] for argument in self.arguments if argument.startswith(f"{key}=")]
        return values[-1] if values else None

    def __str__(self):
        return shlex.join(["gptoss", self.name, *self.arguments])


def page_id(page):
    return str(page.relative_to(ROOT))


def code_blocks(page, language):
    return [code for kind, code in CODE_BLOCK.findall(page.read_text()) if kind == language]


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def commands(page):
    """Return the `gptoss` commands of a page's shell blocks, in order."""
    lines = [line for block in code_blocks(page, "bash") for line in _shell_lines(block)]
    parsed = [_parse_command(shlex.split(line, comments=True)) for line in lines]
    return [command for command in parsed if command]


def write_files(page, folder):
    """Write each code block that the page introduces with a file's name and a colon."""
    for name, content in re.findall(r"`([\w/]+\.\w+)`:\n\n```\w+\n(.*?)```", page.read_text(), re.DOTALL):
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)


def _shell_lines(block):
    """Join continued lines, expand the block's variables, and unwrap what `sbatch --wrap` runs."""
    block = block.replace("\\\n", " ").replace("\\$SLURM_ARRAY_TASK_ID", "0")
    for name, value in re.findall(r'^(\w+)="(.*)"$', block, re.MULTILINE):
        block = block.replace(f"${name}", value)
    return [re.sub(r'.*--wrap "(.*)".*', r"\1", line) for line in block.splitlines()]


def _parse_command(words):
    for index, word in enumerate(words):
        rest = words[index + 1 :]
        if word in ("gptoss", "gptoss_train"):
            return Command(rest[0], rest[1:])
        if Path(word).name in TRAINING_SCRIPTS:
            return Command("bench", rest[1:]) if rest[:1] == ["bench"] else Command("train", rest)
    return None
