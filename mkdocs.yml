site_name: thinner
site_description: PyTorch model compression by pruning, low-rank factorization, quantization and distillation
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
  - Compressing:
      - The fastest file, in one call: fastest.md
      - Model compression: compress.md
      - Latency: speed.md
      - Quantization: quantization.md
      - Resolution and token merging: positions.md
      - Transformers: transformers.md
      - Language models in GGUF: language.md
      - Detection and segmentation: vision.md
      - Knowledge distillation: training.md
      - Metrics: metrics.md
  - Running and deploying:
      - Command line: cli.md
      - Recipes: recipes.md
      - Saving and loading: saving.md
      - ONNX export: export.md
  - Pruning and factorization:
      - What can be pruned: graph.md
      - Structured pruning: pruning.md
      - Pruning during training: structured.md
      - Low-rank factorization and strategies: budgets.md
      - Unstructured pruning and sparsity: sparsity.md
      - Sparse kernels: kernels.md
  - Other methods:
      - Early exit and adaptive inference: adaptive.md
      - Slimmable networks: elastic.md
      - Network morphisms: morphisms.md
      - Neural architecture search: search.md
      - Evolution strategies: evolution.md
      - Multi-task learning: multitask.md
      - Explanations: explain.md
  - Reference:
      - methods.md
      - limits.md
      - glossary.md
      - architecture.md
  - Benchmarks:
      - benchmarks/field.md
      - benchmarks/ways.md
      - benchmarks/language.md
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
