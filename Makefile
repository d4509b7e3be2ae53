CARGO ?= cargo
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

BUILD_PACKAGES := clang g++ libc6-dev
TEST_PACKAGES := $(shell sed 's/\#.*//' tests/packages.txt)
BENCH_PACKAGES := bpftrace ffmpeg heaptrack python3 sqlite3 $(if $(shell command -v perf),,$(if $(shell grep -x ID=ubuntu /etc/os-release),linux-tools-$(shell uname -r),linux-perf))

# Installs those of the given Debian packages that are missing.
define install
	@missing=; for package in $(1); do \
		dpkg-query -W -f '$${Status}' $$package 2>/dev/null | grep -q 'ok installed' \
			|| missing="$$missing $$package"; \
	done; \
	if [ -n "$$missing" ]; then \
		echo "Installing$$missing"; \
		$(SUDO) apt-get update -qq && $(SUDO) env DEBIAN_FRONTEND=noninteractive \
			apt-get install -y -qq --no-install-recommends $$missing; \
	fi
endef

# The tests load probes and make namespaces. Only they run as root, not the build.
SUDO_RUNNER := "sudo", "-E", "env", "HOME=$(HOME)", "PATH=$(PATH)",
AS_ROOT := --config 'target."cfg(unix)".runner = [$(SUDO_RUNNER)]'
CARGO_TEST := $(CARGO) test $(if $(SUDO),$(AS_ROOT)) --workspace --locked --no-fail-fast

.PHONY: demo build build-arm64 arm64-packages package install uninstall bench fuzz test test-long test-limits test-guests soak lint build-packages test-packages

TRACYD := target/release/tracyd
# Sums the folded stacks by thread and by the demo's own functions.
HOTTEST := { stack = $$1; for (i = 2; i <= NF; i++) if ($$i ~ /^flock::[a-z_]+( [0-9]+)?$$/) { \
	split($$i, name, " "); if (index(stack, name[1]) == 0) stack = stack " > " name[1] } \
	last = split($$NF, words, " "); sums[stack] += words[last] } \
	END { for (stack in sums) printf "%6d  %s\n", sums[stack], stack }

demo: TRACYD := target/quick/tracyd
demo: build-packages
	$(CARGO) build --profile quick --locked --target-dir target
	$(CARGO) build --release --locked --examples --target-dir target/demo --manifest-path demo/Cargo.toml
	$(SUDO) $(TRACYD) run -o demo.tracyd -- target/demo/release/examples/flock
	@printf '\nThe hottest stacks, in samples:\n'
	@$(TRACYD) export --format folded demo.tracyd | awk -F ';' '$(HOTTEST)' | sort -rn | head -n 5
	$(TRACYD) export demo.tracyd -o demo.html
	@printf '\nTo see it in Tracy, run this and connect the viewer to 127.0.0.1:8086:\n'
	@printf '    $(TRACYD) replay demo.tracyd\n'
	@printf '\nOr open this page in a browser:\n    %s\n' '$(CURDIR)/demo.html'

build:
	$(CARGO) build --release --locked --target-dir target

ARM64 := aarch64-unknown-linux-gnu
FOR_ARM64 := --target $(ARM64) --config 'target.$(ARM64).linker = "aarch64-linux-gnu-gcc"'

build-arm64: arm64-packages
	$(CARGO) build --release --locked --target-dir target $(FOR_ARM64)

# On an arm64 machine, the usual compiler has that name too.
arm64-packages: build-packages
	$(if $(filter aarch64,$(shell uname -m)),,$(call install,g++-aarch64-linux-gnu))
	test -d "$$(rustc --print target-libdir --target $(ARM64))" || rustup target add $(ARM64)

# `TRACYD=FILE` takes a binary that is already built. Under sudo nothing is built.
BUILD := $(if $(filter file,$(origin TRACYD)),build)
PACKAGE_DIR := target/package

package: $(if $(BUILD),build-packages) $(BUILD)
	$(call install,dpkg-dev jq rpm)
	rm -rf '$(PACKAGE_DIR)/tree'
	$(MAKE) install 'TRACYD=$(TRACYD)' PREFIX=/usr 'DESTDIR=$(PACKAGE_DIR)/tree'
	packaging/debian/build '$(PACKAGE_DIR)/tree' '$(PACKAGE_DIR)'
	packaging/rpm/build '$(PACKAGE_DIR)/tree' '$(PACKAGE_DIR)'

PREFIX ?= /usr/local
ROOT = $(DESTDIR)$(PREFIX)
CONFIG = $(DESTDIR)/etc/tracyd/tracyd.toml

# The package holds all that this installs, with the man pages compressed.
install: $(if $(SUDO_USER),,$(BUILD))
	@test -f '$(TRACYD)' || { echo '$(TRACYD) is missing; run `make build` first' >&2; exit 1; }
	install -D -m 755 '$(TRACYD)' '$(ROOT)/bin/tracyd'
	install -D -m 644 -t '$(ROOT)/lib/systemd/system' systemd/tracyd.service systemd/tracyd.socket
	sed -i 's|/usr/|$(PREFIX)/|' '$(ROOT)/lib/systemd/system/tracyd.service'
	install -D -m 644 systemd/tracyd.sysusers '$(ROOT)/lib/sysusers.d/tracyd.conf'
	test -e '$(CONFIG)' || install -D -m 644 systemd/tracyd.toml '$(CONFIG)'
	install -D -m 644 -t '$(ROOT)/share/doc/tracyd' README.md CHANGELOG.md CONTRIBUTING.md
	find docs -type f | while read -r file; do \
		install -D -m 644 "$$file" '$(ROOT)/share/doc/tracyd/'"$$file" || exit 1; \
	done
	umask 022 && '$(ROOT)/bin/tracyd' support-files '$(ROOT)/share'

# The configuration and the stored crashes stay.
uninstall:
	rm -f '$(ROOT)/bin/tracyd' '$(ROOT)/lib/sysusers.d/tracyd.conf'
	rm -f '$(ROOT)/lib/systemd/system/tracyd.service' '$(ROOT)/lib/systemd/system/tracyd.socket'
	rm -rf '$(ROOT)/share/doc/tracyd'
	rm -f $(addprefix '$(ROOT)'/share/,man/man1/tracyd.1 man/man1/tracyd-*.1 bash-completion/completions/tracyd \
		zsh/vendor-completions/_tracyd fish/vendor_completions.d/tracyd.fish)

# `make bench ONLY=sampling` runs just some.
bench: test-packages target/peers/bin/samply
	$(call install,$(BENCH_PACKAGES))
	$(CARGO) bench $(if $(SUDO),$(AS_ROOT)) --locked --bench peers -- $(ONLY)

# From conda-forge where micromamba is at hand, since that is quicker.
target/peers/bin/samply:
	$(if $(shell command -v micromamba),micromamba create -y -q -p $(CURDIR)/target/peers -c conda-forge samply,\
		$(CARGO) install --locked --root target/peers samply)

test: test-packages
	$(CARGO_TEST)

# Tests that need a virtual machine, minutes or gigabytes. Some disturb others, so one runs at a time.
test-long: test-limits arm64-packages
	$(call install,lintian)
	$(CARGO_TEST) --tests -- --ignored --test-threads=1

# The test programs that go past limits. Each gets 2 GiB and a quarter of an hour.
# The long tests of `symbolize` read large files and test no limit, so they are left to `test-long`.
CAPPED := $(if $(SUDO),$(SUDO_RUNNER)) "timeout", "900", "prlimit", "--data=2147483648"
CAPPED_TEST := $(CARGO_TEST) --config 'target."cfg(unix)".runner = [$(CAPPED)]'
test-limits: test-packages
	$(call install,bindfs)
	$(CAPPED_TEST) --lib $(addprefix --test ,ingest limits recording report server) -- \
		--include-ignored --test-threads=1
	$(CAPPED_TEST) --test symbolize -- --test-threads=1

# Builds the program `e2e` with these options, and prints its path.
E2E_PATH = $$($(CARGO_TEST) --no-run --test e2e --message-format=json-render-diagnostics $(1) \
	| sed -n 's|.*"executable":"\([^"]*/e2e-[^"/]*\)".*|\1|p')

# The end-to-end tests in guests. `MACHINE=oldest_8 ONLY='crash:: waits::'` runs just some.
test-guests: test-packages arm64-packages
	TRACYD_GUEST_PROGRAM="$(call E2E_PATH)" TRACYD_ARM64_PROGRAM="$(call E2E_PATH,$(FOR_ARM64))" \
		TRACYD_GUEST_TESTS='$(ONLY)' $(CARGO_TEST) --test guest_suite -- --nocapture --test-threads=1 $(MACHINE)

# An hour of the service under load. `SOAK_MINUTES=5` is shorter.
soak: test-packages
	$(CARGO_TEST) --test soak -- --nocapture

# `make fuzz ONLY=client FUZZ_SECONDS=60` runs less. A finding is saved beside the target's corpus.
FUZZ_SECONDS ?= 600
FUZZ_TARGETS := client viewer recording control perf-map jitdump scripts unwinder names
FUZZ_PLATFORM = $(shell rustc --print host-tuple)
FUZZ_COVERAGE := level=3 inline-8bit-counters pc-table trace-compares

# With the workspace's lock file, the libraries are those that tracyd ships with.
fuzz: build-packages
	cp Cargo.lock fuzz/
	RUSTFLAGS='-Cpasses=sancov-module $(addprefix -Cllvm-args=-sanitizer-coverage-,$(FUZZ_COVERAGE))' \
		$(CARGO) build --examples --target $(FUZZ_PLATFORM) --target-dir target/fuzz --manifest-path fuzz/Cargo.toml
	ulimit -v 4194304; for name in $(or $(ONLY),$(FUZZ_TARGETS)); do \
		FUZZ_TARGET=$$name FUZZ_CORPUS=target/fuzz/$$name/corpus target/fuzz/$(FUZZ_PLATFORM)/debug/examples/fuzz \
			-max_total_time=$(FUZZ_SECONDS) -timeout=20 -rss_limit_mb=2048 -entropic=0 -print_final_stats=1 \
			-artifact_prefix=target/fuzz/$$name/ target/fuzz/$$name/corpus || exit 1; \
	done

target/mypy:
	$(call install,python3-pip)
	python3 -m pip install --quiet --disable-pip-version-check --target $@ mypy==1.18.2

target/eslint:
	$(if $(shell command -v npm),,$(call install,npm))
	npm install --silent --no-audit --no-fund --ignore-scripts --prefix $@ \
		eslint@9.39.1 @eslint/js@9.39.1 globals@16.5.0 typescript@5.9.3

lint: build-packages target/mypy target/eslint
	NODE_PATH=target/eslint/node_modules target/eslint/node_modules/.bin/eslint --config .ci/eslint.config.cjs --max-warnings 0 \
		report/src tests/readers
	target/eslint/node_modules/.bin/tsc --project report/src/export/html/page
	PYTHONPATH=target/mypy python3 -m mypy --cache-dir target/mypy/cache --disallow-untyped-defs \
		$(wildcard tests/readers/*.py symbolize/tests/symbolize/programs/*.py)
	$(CARGO) fmt --all --check
	$(CARGO) clippy --workspace --all-targets --locked -- -D warnings
	$(CARGO) clippy --workspace --test '*' --locked -- -D warnings
	rustfmt --check --edition 2024 fuzz/src/main.rs
	$(CARGO) fmt --check --manifest-path demo/Cargo.toml
	$(CARGO) clippy --locked --examples --target-dir target/demo --manifest-path demo/Cargo.toml -- -D warnings

build-packages:
	$(call install,$(BUILD_PACKAGES))

test-packages:
	$(call install,$(BUILD_PACKAGES) $(TEST_PACKAGES))
