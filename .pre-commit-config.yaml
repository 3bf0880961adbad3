# The hooks run the tools in .venv, so a commit is checked by the same versions as in .ci/run.
# `launch/setup.sh dev` installs them.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: shellcheck
        name: shellcheck
        entry: .venv/bin/shellcheck
        language: system
        types: [shell]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^gptoss_train/
        pass_filenames: false
      - id: import-linter
        name: import-linter
        entry: .venv/bin/lint-imports
        language: system
        files: ^(gptoss_train/|pyproject\.toml$)
        pass_filenames: false
