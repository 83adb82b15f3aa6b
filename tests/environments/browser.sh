#!/bin/sh
# Installs what the browser tests need: Chromium where it is missing, and Playwright for the interpreter $1.
set -eu

if ! command -v chromium >/dev/null && ! command -v chromium-browser >/dev/null && ! command -v google-chrome >/dev/null; then
    command -v apt-get >/dev/null || { echo "Install Chromium, and put it on PATH as chromium." >&2; exit 1; }
    [ "$(id -u)" -eq 0 ] && as_root=env || as_root="sudo env"
    $as_root apt-get update -qq
    $as_root DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends \
        chromium fonts-dejavu-core fonts-liberation
fi
# It drives the Chromium on PATH, so it downloads no browser of its own.
"$1" -m pip install --quiet playwright==1.66.1
