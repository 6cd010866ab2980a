# Uses the tools in .venv, so that their versions are those of `make test`.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import-linter
        entry: make lint
        language: system
        types_or: [python, toml]
        pass_filenames: false
      - id: no-scans
        name: scans stay out of the repository
        entry: A scan may be patient data. Keep it under data/, which git ignores.
        language: fail
        files: (?i)\.(nii|nii\.gz|nrrd|mha|mhd|dcm)$
        exclude: ^tests/fixtures/
