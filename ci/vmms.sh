#!/usr/bin/env bash
# Boots the image on the lab's bare CPU and under TCG, and runs the VMM backends on real KVM inside the lab.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD

# shellcheck source=ci/qemu.sh
source ci/qemu.sh
qemu='qemu-system-x86_64'
need_qemu $qemu qemu-system-x86 seabios
cargo build --locked --quiet --release
pmucheck=$target/release/pmucheck
lab=("$target/release/pmucheck-lab" --time-limit 300)
rm -rf "$target/vmm-runs"
mkdir "$target/vmm-runs"
cd "$target/vmm-runs"

# expect CODE NAME COMMAND...: the command must exit with CODE. Its output goes to NAME.txt.
expect() {
    local wanted=$1 seen=0
    output=$2.txt
    shift 2
    "$@" >"$output" 2>&1 || seen=$?
    [[ $seen == "$wanted" ]] || complain "$* exits $seen, not $wanted"
    printf '%-24s %s\n' "${output%.txt}" "$(tail -n 2 "$output" | paste -sd ' ' | cut -c 1-120)"
}

complain() {
    cat "$output"
    echo "$0: $1" >&2
    exit 1
}

# says PATTERN...: the last command's output must match each.
says() {
    for pattern in "$@"; do
        grep -qE -- "$pattern" "$output" || complain "$output does not say \"$pattern\""
    done
}

# fails_only RUN ID...: these variants of the saved run fail, and no other.
fails_only() {
    expect $(($# > 1)) "$1" "$pmucheck" report "$1.json" --format ktap
    [[ $(awk '/^not ok/ { print $4 }' "$output" | xargs) == "${*:2}" ]] || complain "the failures are not: ${*:2}"
}

# with_qemu LAB_ARGUMENT...: a lab that has QEMU, its firmware, and what a migration needs.
with_qemu() {
    local home=$target/$qemu files=(/bin/sh cat) file folder
    [[ $(command -v $qemu) != "$home"/* ]] || files+=("$home/root/usr/bin/$qemu")
    while read -r folder; do
        for file in "$folder"/{bios-256k,kvmvapic,multiboot_dma}.bin; do
            [[ ! -e $file ]] || files+=("$file")
        done
    done < <($qemu -L help)
    LD_LIBRARY_PATH=$(library_path "$home") "${lab[@]}" "${files[@]/#/--with=}" --with=$qemu "$@"
}

inside=(--exec "$pmucheck" run)
plain_qemu=("$qemu" -nodefaults -nic none -display none -serial stdio -m 64)

# The slow part starts first. What the runs found is judged below, from their reports.
with_qemu -- \
    "${inside[@]}" --backend qemu --profile all-events -o intel.json -- -accel kvm -cpu Skylake-Server,pmu=on --then \
    "${inside[@]}" --backend qemu --profile none -o intel-off.json -- -accel kvm -cpu host,pmu=off >intel.log 2>&1 &
# A counter that always runs slows the lab, so the watchdog gets only a short run.
with_qemu --nmi-watchdog -- \
    "${inside[@]}" --backend command events.core_cycles.native overflow.period_of_one -o watchdog.json -- \
    "${plain_qemu[@]}" -accel kvm -cpu host -kernel '{image}' >watchdog.log 2>&1 &
with_qemu --cpu zen4 --count-entries -- \
    "${inside[@]}" --backend qemu -o amd.json -- -accel kvm -cpu host,pmu=on --then \
    "${inside[@]}" --backend qemu --profile none -o amd-off.json -- -accel kvm -cpu host,pmu=off >amd.log 2>&1 &
trap wait EXIT

# From a CPU's own account of itself to a report, with no hypervisor.
"$pmucheck" image --output cpuid.elf
"${lab[@]}" --cpu clearwater-forest --image cpuid.elf >cpuid.log
expect 0 import "$pmucheck" profile import cpuid.log
says '^version = 6' '^fixed_mask = 0x77'
"$pmucheck" image --profile clearwater-forest --serial com2 --output bare.elf
"${lab[@]}" --cpu clearwater-forest --image bare.elf >bare.log
expect 1 bare-strict "$pmucheck" report bare.log --strict
says '^FAIL: the run is strict.*Not checked by any case: the LBR.s cycle counts; the LBR.s event logging$'
expect 0 bare "$pmucheck" report bare.log --format json
says '"lab": ?true' '"id":"registers.aliases_drive_a_counter.base","status":"pass"' \
    '"fixed4":"pass"' '"fixed5":"pass"' '"fixed6":"pass"'
head -c 30000 bare.log >cut.log
expect 70 cut-off "$pmucheck" report cut.log
sed '300,310s/ 0/ 1/' bare.log >damaged.log
expect 64 damaged "$pmucheck" report damaged.log
says 'it is damaged'
expect 0 other-cpu "${lab[@]}" --cpu sierra-forest --image bare.elf
says '^Bail out! This CPU contradicts'
expect 0 bare-amd "$pmucheck" run --backend command --strict -- "${lab[@]}" --cpu zen4 --image '{image}'
expect 1 bare-none "$pmucheck" run --backend command --profile none -- "${lab[@]}" --cpu k10 --image '{image}'
# shellcheck disable=SC2016 # The inner shell expands these.
expect 70 no-end "$pmucheck" run --backend command events.branches -- \
    sh -c '"$0" --image "$1" | sed "/^1\.\./,\$ { /pmu: end/d }"' "${lab[0]}" '{image}'
says 'cut off after the last case'

# The successor of docs/new-cpu.md: with its event defined, dead, and left undefined.
# shellcheck disable=SC2016 # The backticks are Markdown.
sed -n '/^```toml$/,/^```$/ { /```/!p }' "$checkout/docs/new-cpu.md" >successor.toml
"$pmucheck" image --profile successor.toml --output successor.elf
"${lab[@]}" --cpu successor.toml --image successor.elf >successor.log
expect 0 successor "$pmucheck" report successor.log --strict --format json
says '"id":"events.memory_stalls.base","status":"pass"' '"fixed7":"pass"'
on_successor=("${lab[@]}" --cpu successor.toml --image '{image}')
expect 1 successor-dead "$pmucheck" run --backend command --profile successor.toml events.memory_stalls --format json \
    -- "${on_successor[@]}" --dead memory_stalls
says '"gp0":"fail"' '"fixed7":"fail"'
expect 1 successor-unknown "$pmucheck" run --backend command --strict events.branches -- "${on_successor[@]}"
says 'Not checked by any case: event 13, .*fixed counter 7'

# TCG has no PMU. QEMU boots the image by Multiboot, and the image powers it off.
expect 4 tcg "$pmucheck" run --backend qemu -- -accel tcg
says 'gives its guest no PMU'
"$pmucheck" image --profile none --output none.elf
timeout 120 "${plain_qemu[@]}" -accel tcg -kernel none.elf </dev/null >none.log
expect 0 tcg-none "$pmucheck" report none.log
# TCG's CPUID implies four counters, and its RDPMC raises #UD. The image goes on after each such exception.
"$pmucheck" image rdpmc --profile none.log --output faults.elf
expect 0 tcg-exceptions timeout 120 "${plain_qemu[@]}" -accel tcg -kernel faults.elf </dev/null
says '^# pmu: 5000006 ' '^not ok' '^# pmu: end'

wait
for run in intel intel-off watchdog amd amd-off; do
    output=${run%%-*}.log
    [[ -s $run.json ]] || complain "the lab did not finish the run $run"
done
# Each failure here is caused by QEMU 10.0, which docs/image.md lists.
fails_only intel registers.misc_enable_describes_pmu.base
says qemu-misc-enable-cleared '^ok [0-9]+ state.registers_survive_migration.base$' 'Withheld: PMU version'
fails_only intel-off
fails_only watchdog
says 'overflow.period_of_one.native # XFAIL' 'half were used at a time' 'perf-based mode were allowed for'
fails_only amd state.registers_survive_migration.base
says qemu-amd-pmu-not-migrated '^ok [0-9]+ events.instructions.native$'
fails_only amd-off disabled.no_pmu.base
says qemu-amd-pmu-off-ignored
