site_name: syncnorm
site_description: Synchronized batch normalization for data-parallel PyTorch
use_directory_urls: false # so that site/index.html works from the disk
theme: readthedocs
exclude_docs: results/*/report.md

nav:
  - Getting started: index.md
  - Pitfalls: pitfalls.md
  - Guides:
      - Convert and fuse a model: convert.md
      - Train in less memory: memory.md
      - Use your framework: recipes.md
      - Come from another library: migrating.md
      - Launch a job: launch.md
      - Run on GPUs: gpu.md
      - Measure what synchronizing costs: profile.md
      - Fix a failing job: troubleshooting.md
  - Reference:
      - API: api.md
      - Batch norm: batchnorm.md
      - Jobs: jobs.md
      - Local response norm: lrn.md
      - Binary weights: binary.md
      - Platforms: platforms.md
      - Benchmarks: benchmarks.md
      - Design: design.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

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
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            members_order: source
