site_name: thinner
site_dir: build/manual
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
hooks:
  - docs/reference.py
exclude_docs: |
  *.py
  __pycache__/
validation:
  anchors: warn
nav:
  - index.md
  - Using:
      - compress.md
      - metrics.md
      - speed.md
      - transformers.md
      - vision.md
      - sparsity.md
      - kernels.md
      - adaptive.md
      - cli.md
      - recipes.md
      - training.md
      - saving.md
      - export.md
      - limits.md
  - Methods:
      - graph.md
      - pruning.md
      - budgets.md
      - elastic.md
      - structured.md
      - evolution.md
      - morphisms.md
      - search.md
      - multitask.md
      - explain.md
      - methods.md
  - Benchmarks:
      - benchmarks/speed.md
      - benchmarks/accuracy.md
      - benchmarks/kinds.md
      - benchmarks/coverage.md
      - benchmarks/leaderboard.md
      - benchmarks/training.md
      - benchmarks/search.md
      - benchmarks/sparsity.md
      - benchmarks/structured.md
      - benchmarks/kernels.md
      - benchmarks/verbs.md
      - benchmarks/morphisms.md
      - benchmarks/multitask.md
      - benchmarks/adaptive.md
  - architecture.md
