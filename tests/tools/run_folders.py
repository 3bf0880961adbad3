"""Run folders with made-up journals, for the commands that only read them."""

import json

import yaml


def write_run(folder, lr=0.1, first=1, last=4, speed=50, held_out=2.5, **more):
    """Steps of 100 tokens, whose loss is 10 less the step."""
    folder.mkdir(parents=True)
    settings = {"run": {"dir": str(folder)}, "stages": {"only": {"lr": lr}}, **more}
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    steps = [
        {"step": n, "stage": "only", "tokens": 100 * n, "tokens_per_second": speed, "loss": 10 - n, "skipped_steps": 0}
        for n in range(first, last + 1)
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in steps) + '{"step": 5, "sta')
    record = {"step": last, "stage": "only", "moment": "end", "seq_len": 10, "loss": held_out, "bits_per_byte": 1.25}
    record |= {"tokens": 90, "bytes": 200}
    record["retrieval"] = {"needle": {"correct": [[1, 2]], "trials": [[4, 4]]}}
    (folder / "evaluations.jsonl").write_text(json.dumps(record) + "\n" if held_out else "")
    return folder
