#!/usr/bin/env bash
# The shared library exports the functions that the header declares, and nothing else.
set -euo pipefail
declared=$(grep -oP '^FERRY_API [^(]*?\K\bferry_\w+(?=\()' "$1" | sort)
exported=$(nm -D --defined-only "$2" | awk '$2 != "A" { sub(/@.*/, "", $3); print $3 }' | sort)
diff <(echo "$declared") <(echo "$exported")
