CARGO ?= cargo
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

BUILD_PACKAGES := clang gcc libc6-dev
TEST_PACKAGES := $(shell sed 's/\#.*//' tests/packages.txt)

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
AS_ROOT := --config 'target."cfg(unix)".runner = ["sudo", "-E", "env", "HOME=$(HOME)", "PATH=$(PATH)"]'
CARGO_TEST := $(CARGO) test $(if $(SUDO),$(AS_ROOT)) --workspace --locked --no-fail-fast

.PHONY: test test-long lint build-packages test-packages

test: test-packages
	$(CARGO_TEST)

# Tests that need a virtual machine, minutes or gigabytes.
test-long: test-packages
	$(CARGO_TEST) --tests -- --ignored

lint: build-packages
	$(CARGO) fmt --all --check
	$(CARGO) clippy --workspace --all-targets --locked -- -D warnings

build-packages:
	$(call install,$(BUILD_PACKAGES))

test-packages:
	$(call install,$(BUILD_PACKAGES) $(TEST_PACKAGES))
