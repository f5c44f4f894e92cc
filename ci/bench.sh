#!/usr/bin/env bash
# Times the command line on this host, for docs/performance.md. It needs hyperfine and GNU time, and an idle machine.
set -euo pipefail
cd "$(dirname "$0")/.."
cargo build --locked --quiet --release
PATH=$(realpath "${CARGO_TARGET_DIR:-target}")/release:$PATH

table=$(mktemp)
trap 'rm -f "$table"' EXIT

# measure HYPERFINE_ARGUMENT...: hyperfine fails if a command does, so an error message is never what gets timed.
measure() {
    hyperfine --shell=none --style none --warmup 1 --runs 5 --export-markdown "$table" "$@"
    cat "$table"
}

measure \
    'pmucheck list' \
    'pmucheck run disabled.no_pmu.base' \
    'pmucheck run --backend model enumeration.every_event.v2_fw1_len13_ebxaaa' \
    'pmucheck run --backend model --tier quick' \
    'pmucheck run --backend model --jobs 1' \
    'pmucheck run --backend model --jobs 2'
# `doctor` exits 4 on a host without a virtual PMU. No other failure is excused.
pmucheck doctor >/dev/null || (($? == 4))
measure --ignore-failure 'pmucheck doctor'
for tier in quick default exhaustive; do
    command time -f "$tier tier on the model: %e s, %M KiB" pmucheck run --backend model --tier "$tier" | tail -n 2
done
cargo bench --locked --quiet --package pmucheck --bench kvm_jobs
