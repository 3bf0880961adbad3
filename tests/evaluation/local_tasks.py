"""Tasks for lm-evaluation-harness that need no download. Their metrics change with every single answer."""

import json
import random

from tests.data.corpora import prose

_FUNCTIONS = """
import os, sys, zlib

def likelihoods(doc, results):
    scores, hits = zip(*results)
    return {"sum": sum(scores), "skew": sum(at * score for at, score in enumerate(scores)), "greedy": sum(hits)}

def text(doc, results):
    return {"crc": zlib.crc32(results[0].encode()) % 1000, "length": len(results[0])}

def fails(doc, results):
    raise RuntimeError("the judge is away")

def exits(doc, results):
    sys.exit(3)
"""


def _metrics(*names):
    return "metric_list:\n" + "".join(
        f"  - {{metric: {name}, aggregation: mean, higher_is_better: true}}\n" for name in names
    )


_CHOICE = "output_type: multiple_choice\ndoc_to_text: '{{question}}'\ndoc_to_choice: choices\ndoc_to_target: label\n"
_WRITE = "output_type: generate_until\ndoc_to_text: '{{question}}'\ndoc_to_target: '{{choices[label]}}'\n"
_SCORES = "process_results: !function functions.likelihoods\n" + _metrics("sum", "skew", "greedy")
_TEXTS = "process_results: !function functions.text\n" + _metrics("crc", "length")
TASKS = {
    "pick": _CHOICE + _metrics("acc", "acc_norm"),
    "scores": _CHOICE + _SCORES,
    "shots": _CHOICE + _SCORES + "num_fewshot: 2\nfewshot_split: test\nfewshot_delimiter: '<|endoftext|>'\n",
    "letters": _CHOICE.replace("choice: choices", "choice: [a, e, i, o]") + _SCORES + "target_delimiter: ''\n",
    "last_word": "output_type: loglikelihood\ndoc_to_text: '{{question}}'\ndoc_to_target: ' {{choices[0]}}'\n",
    "pages": "output_type: loglikelihood_rolling\ndoc_to_text: ''\ndoc_to_target: '{{page}}'\n"
    "metric_list: [{metric: bits_per_byte}, {metric: byte_perplexity}]\n",
    "write": _WRITE + _TEXTS + "generation_kwargs: {until: [e, 'a s'], max_gen_toks: 24}\n",
    "sampled": _WRITE + _TEXTS + "generation_kwargs: {until: [], max_gen_toks: 8, do_sample: true, temperature: 1}\n",
    "wordy": _WRITE + _TEXTS + "generation_kwargs: {until: [e], max_gen_toks: 64}\n",
    "beams": _WRITE + _TEXTS + "generation_kwargs: {until: [], max_gen_toks: 8, num_beams: 4}\n",
    "no_top": _WRITE + _TEXTS + "generation_kwargs: {until: [], do_sample: true, temperature: 1, top_k: -1}\n",
    "number": _WRITE + _TEXTS + "generation_kwargs: {until: [e, 2.]}\n",
    "marked": _WRITE + _TEXTS + "generation_kwargs: {until: [<|turn|>], max_gen_toks: 24}\n",
    "tagged": _CHOICE + _SCORES + "tag: pair\n",
    "unsafe": _WRITE + _TEXTS + "unsafe_code: true\n",
    "typo": _CHOICE.replace("question", "qestion") + _SCORES,
    "fails": _CHOICE + "process_results: !function functions.fails\n" + _metrics("acc"),
    "exits": _CHOICE + "process_results: !function functions.exits\n" + _metrics("acc"),
}


def write_tasks(folder):
    """Some questions are empty, end in spaces, or are longer than the model's context. So are some pages."""
    draw, words = random.Random(0), " ".join(prose(60)).split()

    def text(*sizes):
        start, size = draw.randrange(len(words) - 200), draw.choice(sizes)
        return " ".join(words[start : start + size])

    documents = [
        {
            "question": text(3, 8, 20, 60) + draw.choice(["", "", " ", "\n"]) if number else "",
            "choices": [text(1, 1, 2, 4) for _ in range(4)],
            "label": draw.randrange(4),
            "page": text(1, 10, 40, 150),
        }
        for number in range(14)
    ]
    folder.mkdir(exist_ok=True)
    for name, kept in {"all": documents, "asked": documents[1:]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in kept))
    (folder / "functions.py").write_text(_FUNCTIONS)

    def head(name, file):
        data = f"{{data_files: {{test: '{folder / file}'}}, cache_dir: '{folder / 'cache'}'}}"
        return f"task: {name}\ndataset_path: json\ndataset_kwargs: {data}\ntest_split: test\n"

    for name, body in TASKS.items():
        (folder / f"{name}.yaml").write_text(head(name, "asked.jsonl" if _WRITE in body else "all.jsonl") + body)
    (folder / "lost.yaml").write_text(head("lost", "nowhere.jsonl") + TASKS["pick"])
    (folder / "both.yaml").write_text("group: both\ntask: [scores, letters]\naggregate_metric_list: [{metric: sum}]\n")
    (folder / "torn.yaml").write_text("task: torn\ntag: pair\ndoc_to_text: {{question}} [\n")
    for name, other in (("hen", "egg"), ("egg", "hen")):
        (folder / f"{name}.yaml").write_text(f"group: {name}\ntask: [{other}]\n")
    (folder / "short.yml").write_text(head("short", "all.jsonl") + TASKS["pick"])
    return folder
