# For a machine with CANN 9.1.0. docs/ascend.md has the torch and torch-npu pairs for other releases.
# From the root of a clone: conda env create -f environment-npu.yml && conda activate spkit-npu
name: spkit-npu
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      # torch-npu wants torch's own CPU build, which on x86 is not the one on PyPI.
      - --extra-index-url https://download.pytorch.org/whl/cpu
      - -e .[npu]
