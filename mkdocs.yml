# `make docs` builds the manual into build/site. A page that is not in `nav` fails the build.
site_name: kerasperf
site_dir: build/site
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false

nav:
  - Start:
      - index.md
      - installing.md
      - examples.md
  - Train your own Keras model:
      - precision.md
      - overflow.md
      - memory.md
      - optimizers.md
      - checkpoints.md
      - runtime.md
  - Use the command line:
      - command-line.md
      - models.md
      - your-model.md
      - images.md
      - translation.md
      - speech.md
      - speech-data.md
      - serving.md
      - cloud-storage.md
      - tracking.md
  - Use many workers:
      - many-workers.md
      - jobs.md
      - sharding.md
      - predicting.md
      - virtual-workers.md
      - elastic.md
      - optimizer-state.md
  - Make it faster:
      - slow-runs.md
      - throughput.md
      - timeline.md
      - gpu-check.md
  - Move from other tools:
      - from-horovod.md
      - old-command-lines.md
  - Reference:
      - api.md
      - performance.md
      - limits.md
      - architecture.md
      - CHANGELOG.md
      - CONTRIBUTING.md

not_in_nav: |
  /models/
  /examples/
exclude_docs: |
  /hooks.py
  __pycache__/
validation:
  omitted_files: warn
  anchors: warn

hooks:
  - docs/hooks.py
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true
            merge_init_into_class: true
            separate_signature: true
            docstring_options:
              warn_missing_types: false
