#!/usr/bin/env bash
# Installs spkit from a wheel and from git, each into a new environment outside the clone, and runs a report there.
set -euo pipefail
clone=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"$clone/.venv/bin/pip" wheel -q --no-deps "$clone"
for source in spkit-*.whl "git+file://$clone"; do
    rm -rf env out
    "${PYTHON:-python3}" -m venv env
    env/bin/pip install -q torch==2.13.0 "$source"
    env/bin/spkit report --out out -p seq_lens 3,8 -p world_size 2
done
