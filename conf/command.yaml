# Hydra's own settings, which every command shares. Hydra keeps no output folder or log file, since they would differ
# between ranks and between restarts.
defaults:
  - _self_

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: runs
    subdir: .
  # By default Hydra would print every library's INFO lines, and on standard output, among the text of `generate`.
  hydra_logging:
    formatters: {simple: {class: gptoss_train.terminal.SafeFormatter, format: "%(message)s"}}
    handlers: {console: {stream: "ext://sys.stderr"}}
    root: {level: WARNING}
    loggers: {hydra: {level: INFO}}
  job_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  help:
    template: |
      Override any setting as key=value, or choose from a group as group=option.

      == Groups: train, prepare, inspect, plan and bench take them all, and other commands those named in their settings ==
      $APP_CONFIG_GROUPS
      == Settings ==
      $CONFIG
      Also: --cfg job, --config-dir DIR, --multirun, --hydra-help
