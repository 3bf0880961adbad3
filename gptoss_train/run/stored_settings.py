"""OLD API: these have moved to `run.resume`."""

from gptoss_train.run.resume import read_amendment, read_run_settings, save_amendment, settings_to_yaml

__all__ = ["read_amendment", "read_run_settings", "save_amendment", "settings_to_yaml"]
