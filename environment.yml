# From the root of a clone: conda env create -f environment.yml && conda activate spkit
name: spkit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pytorch-cpu>=2.7
  - charset-normalizer>=3
  - cloudpickle>=3
  - filelock>=3.15
  - huggingface_hub
  - ipykernel
  - ipywidgets>=8
  - jinja2
  - jupyter_client>=8
  - jupyter_core>=5
  - jupyterlab>=4
  - matplotlib-base>=3.8
  - nbformat
  - numpy
  - pandas>=2.1
  - papermill>=2.6
  - pillow
  - psutil
  - pyyaml
  - tqdm
  - pip
  - pip:
      - -e .
