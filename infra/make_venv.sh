#!/bin/sh
# Makes .venv on the Python that .python-version names: make_venv.sh [INTERPRETER]
# An environment on another Python is replaced.
set -eu
version=$(cat .python-version)

fits() {
  "$1" -c "import sys; sys.exit('%d.%d' % sys.version_info[:2] != '$version')" 2>/dev/null
}

refuse() {
  echo "$1" >&2
  exit 1
}

if [ $# -gt 0 ]; then
  fits "$1" || refuse "satdet needs Python $version, and $1 is not that."
fi
fits .venv/bin/python && [ -x .venv/bin/pip ] && exit

for python in "$@" "python$version" python3; do
  fits "$python" && exec "$python" -m venv --clear .venv
done
command -v uv >/dev/null && uv venv --quiet --clear --seed --python "$version" .venv && exit
for conda in micromamba mamba conda; do
  if command -v "$conda" >/dev/null; then
    rm -rf .venv
    exec "$conda" create --quiet --yes --prefix "$PWD/.venv" --override-channels --channel conda-forge "python=$version" pip
  fi
done
refuse "satdet needs Python $version. Install it, or install uv (pipx install uv), which fetches it. Then run this again."
