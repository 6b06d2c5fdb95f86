site_name: tff_secagg
site_description: Real secure aggregation for TensorFlow Federated simulations
use_directory_urls: false  # So that the site can be read straight from its files.
hooks: [mkdocs/hooks.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            docstring_section_style: list
            extensions: [mkdocs/examples.py]
            filters: ["!^_"]
            line_length: 72
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - Installing: install.md
      - Sites: sites.md
      - Command line: cli.md
      - Data: data.md
      - Experiments: experiments.md
      - Studies: studies.md
      - Runtime: runtime.md
      - Protocols: protocols.md
      - Network: network.md
      - Aggregators: aggregators.md
      - Few bits: few-bits.md
      - Attacks: attacks.md
      - Privacy: privacy.md
      - Processes: processes.md
      - Your own algorithm: algorithms.md
      - Asynchronous training: asynchronous.md
      - Stock algorithms: stock-algorithms.md
      - Vertical learning: vertical.md
      - Share files: share-files.md
      - Scale-out: scale-out.md
      - Performance: performance.md
  - Reference:
      - Promises and limits: api.md
      - Glossary: glossary.md
      - reference/setup.md
      - reference/flags.md
      - reference/simulation.md
      - reference/protocols.md
      - reference/network.md
      - reference/aggregators.md
      - reference/privacy.md
      - reference/processes.md
      - reference/experiments.md
      - reference/run-folders.md
      - reference/data.md
      - reference/share-files.md
      - reference/scale-out.md
      - reference/errors.md
      - reference/timings.md
  - Architecture:
      - Overview: architecture.md
      - Proofs: proofs.md
