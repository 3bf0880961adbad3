"""Tells a folder's training, validation and test files apart, by its data set card and by their names.

A *keyword* is a word such as `train`, `dev` or `test` in a path. The keywords and their separators are those of
`datasets.data_files`, and a keyword alone decides the split of a table or a file of token ids. Books and source code
have such words in their names by chance (`test_utils.py`), so a *document file*, which is read whole as one document,
needs more evidence from the files around it.

For example:

| Files                                       | Held out        | Why                                       |
| ------------------------------------------- | --------------- | ----------------------------------------- |
| train.jsonl, my_test.jsonl                  | my_test.jsonl   | A keyword is enough for a file of rows.   |
| wiki_train.txt, wiki_test.txt               | wiki_test.txt   | The name has a counterpart for training.  |
| corpus.txt, corpus_test.txt                 | corpus_test.txt | The name also exists without the keyword. |
| moby_dick.txt, the_test_of_time.txt         | none            | Nothing confirms the keyword.             |
| utils.py, test_utils.py                     | none            | Source code needs train/ and test/.       |
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from fnmatch import fnmatchcase

import yaml

CARD_FILE = "README.md"

TRAIN_SPLIT = "train"
VALIDATION_SPLIT = "validation"
TEST_SPLIT = "test"
# The value of the setting `split` that takes every file.
ALL_SPLITS = "all"

_SPLIT_OF_KEYWORD = {
    **dict.fromkeys(("train", "training"), TRAIN_SPLIT),
    **dict.fromkeys(("validation", "valid", "dev", "val", "heldout", "held_out", "holdout"), VALIDATION_SPLIT),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), TEST_SPLIT),
}
_HELD_OUT_KEYWORDS = [keyword for keyword, split in _SPLIT_OF_KEYWORD.items() if split != TRAIN_SPLIT]

# A word counts only between separators or digits, or at either end of a name.
_WORD_TEMPLATE = r"(?<![^-._ 0-9=/])({})(?![^-._ 0-9/])"
_KEYWORD = re.compile(_WORD_TEMPLATE.format("|".join(_SPLIT_OF_KEYWORD)), re.IGNORECASE)
_HELD_OUT_KEYWORD = re.compile(_WORD_TEMPLATE.format("|".join(_HELD_OUT_KEYWORDS)), re.IGNORECASE)
_KEYWORD_WITH_SEPARATOR = re.compile(rf"[-_.]{_KEYWORD.pattern}|^{_KEYWORD.pattern}[-_.]", re.IGNORECASE)
_NUMBERING = re.compile(r"[-_ .]*\d+([-_]of[-_]\d+)?")

# `push_to_hub` names the files of any split in this way.
_HUB_SHARD = re.compile(r"data/(?P<split>\w+)-\d{5}-of-\d{5}[^/]*")
_CARD_FRONT_MATTER = re.compile(rb"(?:\xef\xbb\xbf)?\s*---\s*\n(.*?)\n---", re.DOTALL)
# The name of a split that is no keyword, and yet is not for training, such as `devtest`.
_HELD_OUT_SPLIT_NAME = re.compile(
    r"(dev|val|mini)?(test|eval|valid|val|dev)(mini|set|data|[AB])?([-_\d].*)?", re.IGNORECASE
)

_PROSE_EXTENSION = re.compile(r"\.(txt|text|raw|tokens)(\.\w+)?$", re.IGNORECASE)
_MARKUP_EXTENSION = re.compile(r"\.(md|markdown|rst)(\.\w+)?$", re.IGNORECASE)
# Names that stand for a split wherever they are.
_CERTAIN_SPLIT_NAME = re.compile(r"(test|validation|valid|val)(\.[\w.]+)?", re.IGNORECASE)
# Names that stand for a split in a folder without source code.
_LIKELY_SPLIT_NAME = re.compile(r"(eval|dev|held_?out|holdout)\.[\w.]+", re.IGNORECASE)
# For code or markup, this share of a folder's files must belong to splits. Otherwise train/ and test/ are just two
# packages among others.
_MIN_SHARE_IN_SPLITS = 0.8
# A folder with no more files than this may hold just one for each of train, validation and test.
_MAX_FILES_OF_PLAIN_SPLIT = 3


def split_of_name(name: str) -> str | None:
    """Return the split that the first keyword in a name stands for, or None if it has no keyword."""
    match = _KEYWORD.search(name)
    return _SPLIT_OF_KEYWORD[match[1].lower()] if match else None


def contains_word(path: str, word: str) -> bool:
    """Return whether a path has a word between separators, such as the name of the split `train_sft`."""
    return bool(re.search(_WORD_TEMPLATE.format(re.escape(word)), path, re.IGNORECASE))


def find_splits(
    paths: Iterable[str],
    documents: Set[str],
    card: bytes = b"",
) -> dict[str, str]:
    """Return the split of each file that has one. The result is empty if all files are for training.

    Args:
        paths: The files, relative to the folder that the user gave.
        documents: The paths that are document files.
        card: The folder's README. What it says of a file overrides the file's name.
    """
    paths = list(paths)
    splits = _find_splits_by_keyword(paths, documents)
    splits |= _find_splits_of_hub_shards(path for path in paths if path not in documents)
    splits |= _find_splits_in_card(paths, card)
    if all(split == TRAIN_SPLIT for split in splits.values()):
        return {}
    return splits


def _find_splits_of_hub_shards(paths: Iterable[str]) -> dict[str, str]:
    """Return the split of each file that `push_to_hub` has named, unless it is for training."""
    split_names = {}
    for path in paths:
        match = _HUB_SHARD.fullmatch(path)
        if match:
            split_names[path] = match["split"]
    splits = _interpret_split_names(set(split_names.values()))
    held_out = {}
    for path, name in split_names.items():
        if splits[name] != TRAIN_SPLIT:
            held_out[path] = splits[name]
    return held_out


def _interpret_split_names(names: Set[str]) -> dict[str, str]:
    """Map the names of one data set's splits to the splits that they stand for.

    If the data set has a training split, a name without a keyword stays a split of its own. If it has none, as where
    each language is a split, such a name counts as training data unless it looks held out, like `devtest`.
    """
    has_training_split = any(split_of_name(name) == TRAIN_SPLIT for name in names)
    splits = {}
    for name in names:
        split = split_of_name(name)
        if split:
            splits[name] = split
        elif has_training_split or _HELD_OUT_SPLIT_NAME.fullmatch(name):
            splits[name] = name
        else:
            splits[name] = TRAIN_SPLIT
    return splits


def _find_splits_in_card(paths: list[str], card: bytes) -> dict[str, str]:
    """Return the split of each file that a glob in the card matches."""
    rules = []
    for split, pattern in _parse_card(card):
        rules.append((split, [path for path in paths if fnmatchcase(path, pattern)]))

    # A split such as `full` may list the files of the others too. The last rule wins, so the known splits go after the
    # unknown ones, the held-out ones after training, and a narrow glob after a wide one.
    precedence = {TRAIN_SPLIT: 1, VALIDATION_SPLIT: 2, TEST_SPLIT: 2}

    def rule_order(rule: tuple[str, list[str]]) -> tuple[int, int]:
        split, matching_paths = rule
        return precedence.get(split, 0), -len(matching_paths)

    rules.sort(key=rule_order)
    splits: dict[str, str] = {}
    for split, matching_paths in rules:
        splits |= dict.fromkeys(matching_paths, split)
    return splits


def _parse_card(card: bytes) -> list[tuple[str, str]]:
    """Return (split, glob) for each entry of a card's `configs`. A README that is no valid card has none."""
    front_matter = _CARD_FRONT_MATTER.match(card)
    if not front_matter:
        return []
    rules = []
    try:
        for config in yaml.safe_load(front_matter[1])["configs"]:
            folder = f"{config['data_dir'].rstrip('/')}/" if config.get("data_dir") else ""
            entries = [entry for entry in config.get("data_files", []) if isinstance(entry, dict)]
            splits = _interpret_split_names({str(entry["split"]) for entry in entries})
            for entry in entries:
                patterns = entry["path"]
                if isinstance(patterns, str):
                    patterns = [patterns]
                for pattern in patterns:
                    # In fnmatch, one star already crosses folders.
                    pattern = pattern.removeprefix("./").replace("**/", "*")
                    rules.append((splits[str(entry["split"])], folder + pattern))
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        return []
    return rules


@dataclass(frozen=True)
class _KeywordName:
    """One component of a path, a folder or the file itself, whose name has a keyword."""

    parent: str  # the path of the folder that holds it
    name: str  # without its numbering
    is_folder: bool
    split: str

    @property
    def family(self) -> tuple[str, str]:
        """The parent folder, and the name with `*` for its keyword. `wiki_train` and `wiki_test` are one family."""
        return self.parent, _KEYWORD.sub("*", self.name, count=1)


def _find_keyword_names(path: str) -> Iterator[_KeywordName]:
    """Yield the components of a path that have a keyword, from the outermost in."""
    components = path.split("/")
    for depth, component in enumerate(components):
        split = split_of_name(component)
        if split:
            yield _KeywordName(
                parent="/".join(components[:depth]),
                name=_NUMBERING.sub("", component),
                is_folder=depth < len(components) - 1,
                split=split,
            )


def _find_splits_by_keyword(paths: list[str], documents: Set[str]) -> dict[str, str]:
    """Return the split of each file whose path has a keyword, unless the keyword seems to be there by chance."""
    if not any(_HELD_OUT_KEYWORD.search(path) for path in paths):
        return {}
    names_by_path = {path: list(_find_keyword_names(path)) for path in paths}
    evidence = _SplitEvidence(names_by_path, documents)
    # Where folders divide the data into splits, a keyword in a file's own name needs evidence.
    folder_splits: set[str] = set()
    for names in names_by_path.values():
        folder_splits.update(name.split for name in names if name.is_folder)
    has_split_folders = TRAIN_SPLIT in folder_splits and len(folder_splits) > 1

    splits = {}
    for path, names in names_by_path.items():
        if path in documents:
            names = [name for name in names if evidence.confirms_for_document(name, path)]
        if has_split_folders:
            confirmed = [name for name in names if name.is_folder or evidence.confirms(name)]
            if confirmed:
                names = confirmed
        if names:
            # The innermost held-out keyword wins over any for training.
            held_out = [name.split for name in names if name.split != TRAIN_SPLIT]
            splits[path] = held_out[-1] if held_out else TRAIN_SPLIT
    return splits


class _SplitEvidence:
    """Judges from a folder's other files whether a keyword in a name really stands for a split."""

    def __init__(
        self,
        names_by_path: dict[str, list[_KeywordName]],
        documents: Set[str],
    ) -> None:
        """Gather the evidence. `names_by_path` has every file of the folder, with or without keywords."""
        all_names = [name for names in names_by_path.values() for name in names]
        self._paths = names_by_path.keys()
        self._families_with_training = {name.family for name in all_names if name.split == TRAIN_SPLIT}
        self._has_code = not all(_PROSE_EXTENSION.search(path) or _MARKUP_EXTENSION.search(path) for path in documents)

        # Only the very word `train` makes a pair, since `training.md` and `evaluation.md` are two pages of a manual.
        paired_families = {name.family for name in all_names if contains_word(name.name, TRAIN_SPLIT)}
        # For each folder: its files that are in such a pair, its files in subfolders with a keyword, and all its files.
        self._paired_files = Counter(
            name.parent for name in all_names if not name.is_folder and name.family in paired_families
        )
        self._files_in_split_folders = Counter(name.parent for name in all_names if name.is_folder)
        self._files_under: Counter[str] = Counter()
        for path in names_by_path:
            folders = path.split("/")[:-1]
            for depth in range(len(folders) + 1):
                ancestor = "/".join(folders[:depth])
                self._files_under[ancestor] += 1

    def confirms(self, name: _KeywordName) -> bool:
        """Return whether a name has a counterpart for training, or can mean nothing but a split."""
        if name.family in self._families_with_training:
            return True
        return bool(_CERTAIN_SPLIT_NAME.fullmatch(name.name))

    def confirms_for_document(self, name: _KeywordName, path: str) -> bool:
        """Return whether a name in the path of a document file stands for a split.

        Prose needs the least evidence, markup such as Markdown needs more, and source code the most.
        """
        is_file_among_texts = not name.is_folder and not self._has_code
        if _PROSE_EXTENSION.search(path):
            is_likely = bool(_LIKELY_SPLIT_NAME.fullmatch(name.name)) or self._has_sibling_without_keyword(path)
            return self.confirms(name) or (is_file_among_texts and is_likely)

        has_training_sibling = name.family in self._families_with_training
        files_in_folder = self._files_under[name.parent]
        if is_file_among_texts:
            if self._has_sibling_without_keyword(path) and files_in_folder <= _MAX_FILES_OF_PLAIN_SPLIT:
                return True
            paired_share = self._paired_files[name.parent] / files_in_folder
            return has_training_sibling and paired_share >= _MIN_SHARE_IN_SPLITS

        share_in_splits = self._files_in_split_folders[name.parent] / files_in_folder
        return name.is_folder and has_training_sibling and share_in_splits >= _MIN_SHARE_IN_SPLITS

    def _has_sibling_without_keyword(self, path: str) -> bool:
        """Return whether another file has the same name without the keyword, as corpus.txt has for corpus_test.txt."""
        folder, slash, name = path.rpartition("/")
        plain_name = _KEYWORD_WITH_SEPARATOR.sub("", name, count=1)
        return plain_name != name and folder + slash + plain_name in self._paths
