"""The manual's links lead somewhere, and the keys, messages and benchmarks that it names exist."""

import ast
import dataclasses
import importlib
import pkgutil
import re
import typing

import pytest

import gptoss_train.config
from tests.docs.pages import DOCS, PAGES, commands, page_id, prose
from tests.support.ranks import ROOT

OTHER_PAGES = [*ROOT.glob("*.md"), ROOT / "benchmarks/README.md", ROOT / "data/README.md"]
GROUPS = {path.name for path in (ROOT / "conf").iterdir() if path.is_dir()}
FILE_ENDINGS = (".json", ".jsonl", ".yaml", ".png", ".gguf", ".safetensors", ".py", ".txt")
# These look like keys, and are members of `RunView`.
NOT_KEYS = {"run.step", "run.stop"}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Return each relative link of a page as its target's path and its anchor."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in found]


@pytest.mark.parametrize("page", sorted({*PAGES, *OTHER_PAGES}), ids=page_id)
def test_every_link_leads_to_a_file_and_a_heading(page):
    missing_files = [target.name for target, _ in links(page) if not target.exists()]
    assert missing_files == []
    missing_headings = [anchor for target, anchor in links(page) if anchor and anchor not in anchors(target)]
    assert missing_headings == []


def test_the_index_lists_every_page():
    listed = {target for target, _ in links(DOCS / "README.md")}
    assert set(DOCS.rglob("*.md")) - listed == {DOCS / "README.md"}


def test_the_benchmarks_that_the_manual_runs_exist():
    modules = {
        name for page in PAGES for name in re.findall(r"-m (benchmarks\.[a-z0-9_.]*\w)\b(?!\.)", page.read_text())
    }
    assert modules
    assert [name for name in modules if not (ROOT / f"{name.replace('.', '/')}.py").exists()] == []


def source_strings():
    """Return the package's strings, docstrings aside, and the launch scripts, as one text."""
    strings = [script.read_text() for script in (ROOT / "launch").glob("*.sh")]
    for path in (ROOT / "gptoss_train").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        constants = [node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
        strings += [node.value for node in constants if isinstance(node.value, str)]
    return "\n".join(strings)


def test_every_message_in_troubleshooting_is_in_the_source():
    first_cells = re.findall(r"^\| (`.*?`) \|", (DOCS / "how-to/troubleshooting.md").read_text(), re.MULTILINE)
    messages = [message for cell in first_cells for message in re.findall(r"`(.*?)`", cell)]
    source = source_strings()
    assert len(messages) > 50
    assert [message for message in messages if not all(part.strip() in source for part in message.split("..."))] == []


@pytest.fixture(scope="module")
def schemas():
    """The settings' dataclasses that no other one contains, which are those of the commands."""
    package = gptoss_train.config
    modules = [
        importlib.import_module(module.name)
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    ]
    classes = {value for module in modules for value in vars(module).values() if is_settings_class(value)}
    sections = {
        inner for outer in classes for hint in typing.get_type_hints(outer).values() for inner in types_in(hint)
    }
    return classes - sections


def is_settings_class(value):
    return isinstance(value, type) and dataclasses.is_dataclass(value) and value.__name__.endswith("Config")


def types_in(hint):
    return [hint, *(inner for argument in typing.get_args(hint) for inner in types_in(argument))]


def has_key(hint, parts):
    """Whether a type has a setting at this path. Any name may follow a mapping."""
    if not parts or hint is typing.Any:
        return True
    if dataclasses.is_dataclass(hint):
        hints = typing.get_type_hints(hint)
        return parts[0] in hints and has_key(hints[parts[0]], parts[1:])
    if typing.get_origin(hint) is dict:
        return has_key(typing.get_args(hint)[1], parts[1:])
    return any(has_key(option, parts) for option in typing.get_args(hint))


def named_keys(page, sections):
    """Return the keys that a page's commands set, and the dotted keys in its sentences and tables."""
    arguments = [argument for command in commands(page) for argument in command.arguments]
    keys = {match[1] for argument in arguments if (match := re.match(r"[+~]?([\w.]+)=", argument))}
    for span in re.findall(r"`([^`]+)`", prose(page)):
        dotted = re.findall(r"(?:^|[ '+~])(\w+(?:\.\w+)+)(?=[= ']|$)", span)
        keys |= {key for key in dotted if key.split(".")[0] in sections and not key.endswith(FILE_ENDINGS)}
    return keys - GROUPS - NOT_KEYS


def test_every_key_in_the_manual_is_a_setting(schemas):
    sections = {field.name for schema in schemas for field in dataclasses.fields(schema)}
    pages = [page for page in PAGES if page.name != "architecture.md"]  # It names modules in the same way.
    keys = {(page_id(page), key) for page in pages for key in named_keys(page, sections)}
    unknown = [(page, key) for page, key in keys if not any(has_key(schema, key.split(".")) for schema in schemas)]
    assert len(keys) > 200
    assert sorted(unknown) == []


def test_a_misspelt_key_would_be_noticed(schemas):
    for key in ("stages.extend.learning_rate", "guard.max_rollback", "data.sources.books.path"):
        assert not any(has_key(schema, key.split(".")) for schema in schemas)
