PYTHON ?= python3
# The interpreter for the benchmark peers that do not install beside jaxml.
PEER_PYTHON ?= python3.14
BENCHMARKS ?= headline real_batches batch_workflows series simulation accelerator_bounds first_calls optimisers
BENCH_ARGS ?=
EXPERIMENTS := $(filter-out experiments/_%,$(wildcard experiments/*.py))
DIAGNOSIS_TESTS := tests/diagnosis
# Files from most packages that compile few programs.
QUICK_TESTS := tests/data/test_input.py tests/data/test_entry_points.py \
	tests/parameters/test_constraints.py tests/models/test_description.py \
	tests/penalties/test_penalties.py tests/maximisation/test_lasso_defaults.py \
	tests/estimation/test_fit.py tests/estimation/test_batches.py \
	tests/estimation/test_r_references.py tests/inference/test_robust.py \
	tests/inference/test_intervals.py tests/results/test_ratios.py \
	tests/formula/test_terms.py tests/formula/test_arguments.py tests/mixed/test_comparisons.py

.PHONY: demo test test-quick stress lint docs experiments bench gpu
.PRECIOUS: .venv-%/installed

demo: .venv-experiments/installed
	.venv-experiments/bin/python experiments/gradient_vs_closed_form.py

test: .venv-test/installed
	.venv-test/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --quiet

test-quick: .venv-test/installed
	.venv-test/bin/pytest --numprocesses 2 --dist loadfile --quiet $(QUICK_TESTS)

# A status must not depend on the draw, or on how the CPU rounds.
stress: .venv-test/installed
	JAXML_SEEDS=20 .venv-test/bin/pytest --quiet $(DIAGNOSIS_TESTS)
	JAXML_SEEDS=20 XLA_FLAGS=--xla_cpu_max_isa=SSE4_2 .venv-test/bin/pytest --quiet $(DIAGNOSIS_TESTS)

lint: .venv-test/installed
	.venv-test/bin/ruff check
	.venv-test/bin/ruff format --check
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports --no-cache

# Every warning fails the build. An incremental build would not repeat one, so this starts clean.
docs: .venv-docs/installed
	rm -rf docs/_build
	.venv-docs/bin/sphinx-build --quiet --fail-on-warning --conf-dir docs/site \
		--doctree-dir docs/_build/doctrees . docs/_build/html
	@echo "Open docs/_build/html/index.html"

experiments: .venv-experiments/installed
	for script in $(EXPERIMENTS); do .venv-experiments/bin/python $$script || exit; done

# Without PEER_PYTHON its peers are skipped. The unset variables would override the choice of BLAS
# kernels, and would make every new process compile its imports again.
bench: .venv-bench/installed $(if $(shell command -v $(PEER_PYTHON)),.venv-peers/installed)
	unset OPENBLAS_CORETYPE OPENBLAS_L2_SIZE PYTHONDONTWRITEBYTECODE; \
	for name in $(BENCHMARKS); do \
		.venv-bench/bin/python experiments/benchmarks/$$name.py $(BENCH_ARGS) || exit; \
	done

# The tests that compare a GPU with the CPU, then the benchmarks on it.
gpu: .venv-gpu/installed
	.venv-gpu/bin/python -c "import jax; print(jax.devices('gpu'))"
	.venv-gpu/bin/pytest --quiet -m gpu
	.venv-gpu/bin/python experiments/benchmarks/gpu.py

.venv-peers/installed: pyproject.toml
	$(PEER_PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --group peers
	touch $@

# One virtual environment for each extra.
.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet --editable ".[$*]"
	touch $@
