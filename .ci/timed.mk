# Runs each line of a recipe through .ci/timed.
SHELL = $(if $@,.ci/timed $(patsubst $(CURDIR)/%,%,$@),/bin/sh)
