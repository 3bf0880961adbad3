"""Launching a run with W&B offline, and reading back what W&B stored."""

import collections
import json


def wandb_records(folder):
    """Those in a W&B offline file: blocks of 32 KiB, holding pieces of protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = next(folder.glob("*.wandb")).read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(pending)
            pending = b""


def wandb_rows(folder):
    for record in wandb_records(folder):
        if items := record.history.item:
            yield {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def wandb_launch(folder):
    """The records of the run's last launch, by kind."""
    found = collections.defaultdict(list)
    for record in wandb_records(max(folder.glob("wandb/offline-run-*"), key=lambda path: path.stat().st_mtime_ns)):
        found[kind := record.WhichOneof("record_type")].append(getattr(record, kind))
    return found
