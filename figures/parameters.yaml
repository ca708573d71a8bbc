# The long sweeps behind this folder's figures, which `make figures` runs. The notebooks' own defaults are short.
control_lengths: null  # every length
overwrite: true

01_padding:
  seq_lens: [1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 16, 17, 61, 256, 1021, 2048]
02_attention:
  seq_lens: [1, 2, 3, 4, 5, 13, 32, 61, 128, 257, 1021, 2048, 4099]
  dtype: [fp32, fp16]
03_ascend_310p:
  seq_lens: [1, 3, 16, 257, 1021, 4099]
04_strategies:
  seq_lens: [1, 7, 32, 257, 2048]
  planned_world_sizes: [2, 4, 8, 16, 64, 256, 1024]
  traced_world_sizes: [2, 8, 64]
06_check_your_own:
  seq_lens: [1, 3, 5, 16, 61, 256, 1021]
  block_seq_lens: null
07_your_own_study:
  seq_lens: [3, 16, 61, 256]
08_decode:
  seq_lens: [1, 3, 64, 1021, 8192]
09_documents:
  seq_lens: [61, 1024, 4096]
  packs: 20
