#!/bin/sh
# Make .venv for the Makefile, unless a working one is there. The argument names a Python, and may
# be empty. A .venv that is half made, too old, or from another Python than that one is replaced.
python=${1:-python3}
version='import sys; print("%d.%d" % sys.version_info[:2])'
is_new_enough='import sys; sys.exit(sys.version_info < (3, 11))'
remedy="name another, as in: make demo PYTHON=python3.12"

fail() {
    echo "$1" >&2
    exit 1
}

if .venv/bin/python -c "import pip; $is_new_enough" 2>/dev/null; then
    [ -z "$1" ] && exit 0
    [ "$(.venv/bin/python -c "$version")" = "$("$python" -c "$version" 2>/dev/null)" ] && exit 0
fi

# With .venv activated, python3 is its own, and is about to be deleted. So find the original.
found=$("$python" -c 'import os, sys; print(os.path.realpath(sys.executable))' 2>/dev/null) ||
    fail "$python was not found; install Python 3.11 or later, or $remedy"
its_version=$("$found" -c "$version")
"$found" -c "$is_new_enough" ||
    fail "tinyengine needs Python 3.11 or later, and $python is $its_version; $remedy"
"$found" -c 'import ensurepip, venv' 2>/dev/null ||
    fail "$python cannot make a virtual environment; on Debian or Ubuntu, install python$its_version-venv"
# Packages that are there for the same version of Python are kept.
[ "$(.venv/bin/python -c "$version" 2>/dev/null)" = "$its_version" ] || clear=--clear
"$found" -m venv ${clear:-} .venv
