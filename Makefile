PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PYTEST = pytest -n 2 --dist worksteal $(ARGS)

.PHONY: report test quick lint lab figures bench field survey test-torch test-install

report: $(READY)
	$(BIN)/spkit report $(ARGS)

test: lint
	$(BIN)/$(PYTEST)

quick: lint
	$(BIN)/$(PYTEST) -m quick

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

lab: $(READY)
	$(BIN)/jupyter lab --allow-root notebooks

# Every notebook at its long lengths, the one that downloads models too.
figures: $(READY)
	$(BIN)/spkit report notebooks/*.ipynb --out runs/figures -f figures/parameters.yaml
	rm -f figures/[0-9]*
	cp runs/figures/*.png runs/figures/*.csv runs/figures/*.json figures/

bench: $(READY) .peers/.ready
	$(BIN)/python benchmarks/warm_ranks.py
	$(BIN)/python benchmarks/verdicts.py
	$(BIN)/python benchmarks/false_alarms.py
	$(BIN)/python benchmarks/race.py --out runs/race.csv $(ARGS)
	benchmarks/slow_link.sh $(BIN)/python benchmarks/race.py --out runs/race.csv $(ARGS)
	$(BIN)/python benchmarks/race_table.py runs/race.csv --figure runs/race.png
	$(BIN)/python benchmarks/long.py
	$(BIN)/python benchmarks/layouts.py
	$(BIN)/python benchmarks/estimates.py

# Verdicts on pinned releases of real libraries. MINDSPEED names a checkout of it, and ARGS some of the rows.
field: $(READY)
	$(BIN)/python benchmarks/field/run.py $(if $(MINDSPEED),--mindspeed $(MINDSPEED)) $(ARGS)

# The planner's sizes, and spkit.hf, on every language model in transformers. CONFIGS names folders of more configs.
survey: $(READY)
	$(BIN)/python benchmarks/configs.py $(CONFIGS)
	$(BIN)/python benchmarks/architectures.py $(ARGS)

# The suite on another torch: make test-torch TORCH=2.7.1
CONDA ?= micromamba
TORCH ?= 2.7.1
test-torch:
	test -d .venv-$(TORCH) || $(CONDA) create -y -p ./.venv-$(TORCH) -c conda-forge pip pytorch-cpu=$(TORCH)
	.venv-$(TORCH)/bin/python -m pip install -q -e ".[dev]"
	.venv-$(TORCH)/bin/python -m $(PYTEST)

test-install: $(READY)
	PYTHON=$(PYTHON) bash tests/install.sh

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0 -e ".[dev]"
	$(BIN)/python -m compileall -q spkit
	touch $@

.peers/.ready: benchmarks/peers.txt | $(READY)
	rm -rf .peers
	DS_BUILD_OPS=0 $(BIN)/pip install -q --no-deps --target .peers -r $<
	touch $@
