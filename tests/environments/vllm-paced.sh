#!/bin/sh
# Builds an environment with the official vLLM, in the folder $1. It needs no GPU: paced_vllm/ replaces the worker.
set -eu
target=$1
version=0.35.0
stamp="$target/.installed-$(cksum < "$0" | cut -d' ' -f1)"

if [ ! -e "$stamp" ]; then
    "${PYTHON:-python3}" -m venv "$target"
    "$target/bin/pip" install --quiet --no-deps "vllm==$version"
    # Its requirements, without the extras and the kernels, which take gigabytes.
    "$target/bin/python" -c 'import importlib.metadata as m; print(*m.requires("vllm"), sep="\n")' |
        grep -viE 'extra ==|^(torch|nvidia|nvtx|pynv|flashinfer|tilelang|quack|humming|tokenspeed|fastsafe|instanttensor|opencv)' \
            > "$target/requirements.txt"
    "$target/bin/pip" install --quiet --no-warn-conflicts torch==2.13.0 --requirement "$target/requirements.txt"
    touch "$stamp"
fi
cp -r "$(dirname "$0")"/paced_vllm/paced_* "$("$target/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"
