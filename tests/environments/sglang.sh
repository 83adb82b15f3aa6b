#!/bin/sh
# Builds an environment in which SGLang runs on a CPU, for tests only, in the folder $1. It takes about 6 GB.
set -eu
target=$1
stamp="$target/.installed-$(cksum < "$0" | cut -d' ' -f1)"
[ -e "$stamp" ] && exit 0

"${PYTHON:-python3}" -m venv "$target"
"$target/bin/pip" install --quiet torch==2.14.1 torchvision==0.29.1 transformers==5.19.0 compressed-tensors==0.18.0 \
    xgrammar==0.2.9 apache-tvm-ffi==0.1.11 openai==2.8.0 openai-harmony==0.0.4 'meteorjson<4' aiohttp blake3 dill \
    einops fastapi gguf jsonschema msgspec partial_json_parser psutil pybase64 python-multipart pyzmq requests \
    sentencepiece setproctitle soundfile uvicorn uvloop xxhash
# Its other requirements are GPU kernels.
"$target/bin/pip" install --quiet --no-deps sglang==1.0.1
touch "$stamp"
