site_name: steadylearn
theme: readthedocs

nav:
  - index.md
  - Tutorials:
      - your-images.md
      - first-experiment.md
  - How-to guides:
      - corrections.md
      - serving.md
      - library.md
      - training-loop.md
      - data.md
      - runs.md
      - sweeps.md
      - reports.md
      - gpu.md
      - add-a-method.md
  - Reference:
      - settings.md
      - methods.md
      - steady.md
      - metrics.md
      - api.md
      - architecture.md
  - Measurements:
      - results.md
      - speed.md
      - reproduction.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
