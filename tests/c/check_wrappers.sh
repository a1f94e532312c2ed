#!/usr/bin/env bash
# Usage: check_wrappers.sh LIBRARY TEST. Fails if the library makes a call that no test can fail.
set -euo pipefail

cannot_fail='^(_.*|ferry_.*|crc32.*|mem[a-z]+|str[a-z_]+|v?snprintf|sqrtf?|qsort|sig[a-z]+set|bcmp'
cannot_fail+='|clock_gettime|(secure_)?getenv|get(euid|pid|pagesize|auxval)|sysconf|uname|sched_yield'
cannot_fail+='|bsearch|iconv(_close)?|gnu_dev_.*|eventfd_(read|write)|io_uring_queue_exit|pthread_.*)$'
# Only GPUs lead to these. The fake driver has its own way to fail each call.
for_gpus='^(dl(open|sym|error)|t(search|find|delete|destroy)|(open|read|close)dir|access|fopen|getline|fclose)$'

unwrapped=$(comm -23 <(nm --undefined-only "$1" | awk '$1 == "U" { print $2 }' | sort -u) \
    <(nm --defined-only "$2" | sed -n 's/.* __wrap_//p' | sort -u) |
    grep -Ev "$cannot_fail|$for_gpus" || true)
if [[ $unwrapped ]]; then
    echo "support/failing_calls.c lacks:" "$unwrapped"
    exit 1
fi
