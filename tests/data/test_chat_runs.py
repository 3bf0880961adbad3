"""Real runs on conversations: those that do not fit, and steps with nothing to predict."""

from tests.data.chats import assistant, user, write_rows

LONG_PROMPTS = [{"messages": [user(f"{number} " + "tide " * 150), assistant("Yes.")]} for number in range(4)]


def on_chats(tmp_path):
    path = write_rows(tmp_path / "chats.jsonl", LONG_PROMPTS)
    return ["data=chat", f"data.paths=['{path}']", "data.val_fraction=0", "stages.pretrain.batch_tokens=32"]


def test_conversations_that_do_not_fit_are_refused_before_the_first_step(run, tmp_path):
    assert "longer than a sequence of 32 tokens" in run.refusal(*on_chats(tmp_path))
    assert not (run.dir / "metrics.jsonl").exists()


def test_a_step_with_nothing_to_predict_has_no_loss(run, tmp_path):
    # A lone document of 33 tokens leaves its separator for a row of its own.
    write_rows(path := tmp_path / "text.jsonl", [{"text": "x" * 32}])
    settings = [f"data.paths=['{path}']", "data.val_fraction=0", "model.vocab_size=257", "run.until=pretrain"]
    said = run.train(
        *settings, "stages.pretrain.batch_tokens=32", "stages.extend.yarn_factor=1", "stages.extend.seq_len=32"
    )
    empty = [row for row in run.records() if not row["loss"]]
    assert len(empty) == 2 and all(row["loss"] is None and not row["skipped"] for row in empty)
    assert not any(row.get("loss/entry/main") == 0 for row in run.records())
    assert "loss 0.0000" not in said and "loss nan" not in said
    assert run.state(4).isfinite().all()
