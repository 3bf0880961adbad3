"""Makes a run look as if an earlier release had saved it."""

from dataclasses import replace

from gptoss_train.checkpoint.manifest import MANIFEST_FILE, Manifest


def without_run_settings(run):
    """As in formats 1 to 4, which store the maths and leave the rest to config.yaml."""
    for step in run.saved_steps():
        manifest = Manifest.read(run.checkpoint(step))
        history = manifest.training["history"]
        del history["run_settings"]
        history["settings"] = {key: value for key, value in history["settings"].items() if "reader_version" not in key}
        (run.checkpoint(step) / MANIFEST_FILE).write_text(manifest.to_text())


def as_of_first_defaults(run):
    """Take out of each checkpoint what that release did not store. The run must have been given its values."""
    for step in run.saved_steps():
        manifest = Manifest.read(run.checkpoint(step))
        history = manifest.training["history"]
        newer = ("defaults_version", ".yarn_betas")
        settings = {key: value for key, value in history["settings"].items() if not key.endswith(newer)}
        training = {key: manifest.training[key] for key in ("progress", "start")}
        training["history"] = {"settings": settings, "stages": history["stages"], "streams": history["streams"]}
        (run.checkpoint(step) / MANIFEST_FILE).write_text(replace(manifest, training=training).to_text())
