project:
  type: website
  output-dir: _docs

format:
  html:
    theme: cosmo
    toc: true
    code-overflow: wrap
    grid:
      body-width: 900px

website:
  title: fsdpqlora
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 2
    contents:
      - index.ipynb
      - section: Tutorials
        contents: tutorials/*.ipynb
      - section: Manual
        contents:
          - docs/walkthrough.md
          - docs/choosing.md
          - docs/python.md
          - reference/options.ipynb
          - docs/planning.md
          - docs/data.md
          - docs/models.md
          - docs/training.md
          - docs/objectives.md
          - docs/distillation.md
          - docs/rewards.md
          - docs/experiments.md
          - docs/speed.md
          - docs/runs.md
          - docs/machines.md
          - docs/failures.md
          - docs/results.md
          - docs/serving.md
          - docs/migrating.md
          - docs/formats.md
          - docs/benchmarks.md
          - docs/tested.md
      - CHANGELOG.md
      - CONTRIBUTING.md
      - section: Source
        contents:
          - section: Top level
            contents: /[0-9]*.ipynb
          - auto: config
          - auto: kernels
          - auto: weights
          - auto: data
          - auto: model
          - auto: parallel
          - auto: training
          - auto: base
          - auto: inference
          - auto: online
          - auto: serving
          - auto: exporting
          - auto: planning
          - auto: ui
          - auto: supervision
          - auto: commands
          - auto: simulation
