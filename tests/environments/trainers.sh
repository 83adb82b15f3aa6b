#!/bin/sh
# Builds an environment in the folder $2 that adds other projects' trainers to that of the interpreter $1.
set -eu
target=$2
stamp="$target/.installed-$(cksum < "$0" | cut -d' ' -f1)"
[ -e "$stamp" ] && exit 0

purelib='import sysconfig; print(sysconfig.get_path("purelib"))'
"$1" -m venv "$target"
echo "import site; site.addsitedir('$("$1" -c "$purelib")')" > "$("$target/bin/python" -c "$purelib")/base.pth"
"$target/bin/pip" install --quiet trl==1.20.0 tensordict==0.10.0 codetiming hydra-core torchdata pillow pylatexenc cachetools fastapi uvicorn
# Without their requirements, which pin an older transformers and need CUDA to build.
"$target/bin/pip" install --quiet --no-deps verl==0.9.1 openrlhf==0.11.2
touch "$stamp"
