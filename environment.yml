# From the root of the checkout:  micromamba create -f environment.yml
name: tinyengine
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - pytorch-cpu>=2.11
  - transformers>=5.23
  - filelock
  - huggingface_hub
  - jinja2
  - msgspec>=0.19
  - numba>=0.63
  - numpy>=1.26
  - safetensors
  - tqdm
  # For the book:
  - anywidget>=0.9
  - ipywidgets>=8.1
  - jupyterlab>=4
  - matplotlib-base>=3.9
  - pip
  - pip:
      - -e .
