"""Telling a folder's training, validation and test files apart by their names.

The keywords and their separators are those of `datasets.data_files`, and apply as they stand to tables and files of
ids. Books and source code have such words in their names by chance, so a file that is one document needs more evidence.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from fnmatch import fnmatchcase

import yaml

CARD = "README.md"
TRAIN_SPLIT, VALIDATION, TEST, ALL_SPLITS = "train", "validation", "test", "all"

_SPLIT_OF_KEYWORD = {
    **dict.fromkeys(("train", "training"), TRAIN_SPLIT),
    **dict.fromkeys(("validation", "valid", "dev", "val", "heldout", "held_out", "holdout"), VALIDATION),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), TEST),
}
_WORD = r"(?<![^-._ 0-9=/])({})(?![^-._ 0-9/])"
_KEYWORD = re.compile(_WORD.format("|".join(_SPLIT_OF_KEYWORD)), re.IGNORECASE)
_HELD_OUT_KEYWORD = re.compile(
    _WORD.format("|".join(word for word, split in _SPLIT_OF_KEYWORD.items() if split != TRAIN_SPLIT)), re.IGNORECASE
)
_NUMBERING = re.compile(r"[-_ .]*\d+([-_]of[-_]\d+)?")
_PROSE = re.compile(r"\.(txt|text|raw|tokens)(\.\w+)?$", re.IGNORECASE)
_MARKUP = re.compile(r"\.(md|markdown|rst)(\.\w+)?$", re.IGNORECASE)
_SHARD = re.compile(r"data/(?P<split>\w+)-\d{5}-of-\d{5}[^/]*")  # as `push_to_hub` names the files of any split
_SOUNDS_HELD_OUT = re.compile(
    r"(dev|val|mini)?(test|eval|valid|val|dev)(mini|set|data|[AB])?([-_\d].*)?", re.IGNORECASE
)
_KEYWORD_WITH_SEPARATOR = re.compile(rf"[-_.]{_KEYWORD.pattern}|^{_KEYWORD.pattern}[-_.]", re.IGNORECASE)
_A_SPLIT_AMONG_TEXTS = re.compile(r"(eval|dev|held_?out|holdout)\.[\w.]+", re.IGNORECASE)
_PLAINLY_A_SPLIT = re.compile(r"(test|validation|valid|val)(\.[\w.]+)?", re.IGNORECASE)
_LEAST_SHARE_IN_SPLITS = 0.8  # of a folder's source files, for its train/ and test/ to be more than two packages


def split_in(name: str) -> str | None:
    """Return the split that the first keyword in a name stands for."""
    found = _KEYWORD.search(name)
    return _SPLIT_OF_KEYWORD[found[1].lower()] if found else None


def has_word(path: str, word: str) -> bool:
    """Return whether a path has the name of a split that is no keyword, such as `train_sft`."""
    return bool(re.search(_WORD.format(re.escape(word)), path, re.IGNORECASE))


def find_splits(paths: Iterable[str], documents: Set[str], card: bytes = b"") -> dict[str, str]:
    """Return the split of each file whose path tells one. It is empty if all are for training.

    The paths are relative to the folder that the user gave. `documents` are those that are read whole.
    What the folder's data set `card` says of a file comes before its name.
    """
    paths = list(paths)
    splits = _splits_by_name(paths, documents)
    shards = {path: found["split"] for path in paths if path not in documents and (found := _SHARD.fullmatch(path))}
    meanings = _meanings(set(shards.values()))
    splits |= {path: meanings[name] for path, name in shards.items() if meanings[name] != TRAIN_SPLIT}
    precedence = {TRAIN_SPLIT: 1, VALIDATION: 2, TEST: 2}  # a split such as `full` may list the files of the others too
    patterns = _patterns_in(card)
    matches = {pattern: [path for path in paths if fnmatchcase(path, pattern)] for _, pattern in patterns}
    for split, pattern in sorted(patterns, key=lambda pair: (precedence.get(pair[0], 0), -len(matches[pair[1]]))):
        splits |= dict.fromkeys(matches[pattern], split)
    return splits if set(splits.values()) - {TRAIN_SPLIT} else {}


def _meanings(names: Set[str]) -> dict[str, str]:
    """Tell what the names of a data set's splits stand for.

    Beside a training split, an unknown name is a split of its own. Without one, as where each language is a split, all
    are for training unless they sound like `devtest`.
    """
    known = {name: split_in(name) for name in names}
    has_training = TRAIN_SPLIT in known.values()
    return {
        name: split or (name if has_training or _SOUNDS_HELD_OUT.fullmatch(name) else TRAIN_SPLIT)
        for name, split in known.items()
    }


def _patterns_in(card: bytes) -> list[tuple[str, str]]:
    """List the splits and their globs in a card's `configs`. A README that is no card has none."""
    if not (front_matter := re.match(rb"(?:\xef\xbb\xbf)?\s*---\s*\n(.*?)\n---", card, re.DOTALL)):
        return []
    patterns = []
    try:
        for config in yaml.safe_load(front_matter[1])["configs"]:
            folder = f"{config['data_dir'].rstrip('/')}/" if config.get("data_dir") else ""
            entries = [entry for entry in config.get("data_files", []) if isinstance(entry, dict)]
            meanings = _meanings({str(entry["split"]) for entry in entries})
            for entry in entries:
                globs = [entry["path"]] if isinstance(entry["path"], str) else entry["path"]
                split = meanings[str(entry["split"])]
                patterns += [(split, folder + glob.removeprefix("./").replace("**/", "*")) for glob in globs]
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        return []
    return patterns


def _splits_by_name(paths: list[str], documents: Set[str]) -> dict[str, str]:
    if not any(map(_HELD_OUT_KEYWORD.search, paths)):
        return {}
    parts = {path: list(_named_parts(path)) for path in paths}
    evidence = _Evidence(parts, documents)
    folder_splits = {part.split for found in parts.values() for part in found if part.is_folder}
    folders_decide = TRAIN_SPLIT in folder_splits and len(folder_splits) > 1  # a file's name then needs evidence
    splits = {}
    for path, found in parts.items():
        if path in documents:
            found = [part for part in found if evidence.marks_document(part, path)]
        if folders_decide:
            found = [part for part in found if part.is_folder or evidence.marks_file(part)] or found
        if found:
            splits[path] = next((part.split for part in reversed(found) if part.split != TRAIN_SPLIT), TRAIN_SPLIT)
    return splits


@dataclass(frozen=True)
class _Part:
    """The name of a folder or a file in a path, which has a keyword."""

    parent: str
    name: str  # without its numbers
    is_folder: bool
    split: str

    @property
    def pattern(self) -> tuple[str, str]:
        """What it has in common with the same name of another split."""
        return self.parent, _KEYWORD.sub("*", self.name, count=1)


def _named_parts(path: str) -> Iterator[_Part]:
    names = path.split("/")
    for depth, name in enumerate(names):
        if split := split_in(name):
            yield _Part("/".join(names[:depth]), _NUMBERING.sub("", name), depth < len(names) - 1, split)


class _Evidence:
    """What the other files of a folder say of a keyword in one document's path."""

    def __init__(self, parts: dict[str, list[_Part]], documents: Set[str]) -> None:
        every = [part for found in parts.values() for part in found]
        self._trained = {part.pattern for part in every if part.split == TRAIN_SPLIT}
        self._paths = parts.keys()
        self._has_code = not all(_PROSE.search(path) or _MARKUP.search(path) for path in documents)
        # `training.md` and `evaluation.md` are two pages of a manual.
        called_train = {part.pattern for part in every if has_word(part.name, TRAIN_SPLIT)}
        self._paired = Counter(part.parent for part in every if not part.is_folder and part.pattern in called_train)
        self._in_split_folders = Counter(part.parent for part in every if part.is_folder)
        self._under: Counter[str] = Counter()
        for path in parts:
            folders = path.split("/")[:-1]
            self._under.update("/".join(folders[:depth]) for depth in range(len(folders) + 1))

    def marks_file(self, part: _Part) -> bool:
        return part.pattern in self._trained or bool(_PLAINLY_A_SPLIT.fullmatch(part.name))

    def marks_document(self, part: _Part, path: str) -> bool:
        has_training_sibling = part.pattern in self._trained
        is_among_texts = not part.is_folder and not self._has_code
        if _PROSE.search(path):
            is_plain = bool(_A_SPLIT_AMONG_TEXTS.fullmatch(part.name)) or self._has_counterpart(path)
            return self.marks_file(part) or (is_among_texts and is_plain)
        if is_among_texts:
            share = self._paired[part.parent] / self._under[part.parent]
            is_pair = self._has_counterpart(path) and self._under[part.parent] <= len((TRAIN_SPLIT, VALIDATION, TEST))
            return is_pair or (has_training_sibling and share >= _LEAST_SHARE_IN_SPLITS)
        share = self._in_split_folders[part.parent] / self._under[part.parent]
        return part.is_folder and has_training_sibling and share >= _LEAST_SHARE_IN_SPLITS

    def _has_counterpart(self, path: str) -> bool:
        """Return whether a file has the name of another but for its keyword, as `corpus_test.txt` has."""
        folder, slash, name = path.rpartition("/")
        other = _KEYWORD_WITH_SEPARATOR.sub("", name, count=1)
        return other != name and folder + slash + other in self._paths
