//! The registers of the branch records: which exist, and what they take.

use pmucheck_profiles::lbr::LbrControl;
use pmucheck_profiles::{Lbr, set_bits};

use super::branches::jumps;
use super::recorder::{Recorder, Settings};
use super::{ARCHITECTURAL, OFFERED, RECORDS, WRITABLE, stack};
use crate::x86::support::*;

const DEPTH: Basis = Basis::Architecture("Intel SDM vol. 3B, \"Last Branch Records\": \"Depth\"");

/// The registers of a kind of branch records that the guest is not offered do not exist.
#[case(without_pmu, needs = [needs::INTEL], sweep = sweep::without_lbr)]
fn absent_unless_offered(pmu: &Pmu, g: &mut Guest) {
    let is_architectural = matches!(pmu.lbr, Some(Lbr::Architectural(_)));
    if !is_architectural {
        let entries = [msr::LBR_FROM_IP, msr::LBR_TO_IP, msr::LBR_INFO].map(|range| (range.at(0), 0));
        for (register, value) in [(msr::LBR_CTL, 0), (msr::LBR_DEPTH, 32)].into_iter().chain(entries) {
            expect_absent(g, register, value);
        }
    }
    // CPUID cannot deny legacy records. It is KVM's rule that format 0 does, and Intel's that the two kinds never meet.
    if is_architectural || pmu.lbr.is_none() && g.platform().kvm_rules {
        for register in [msr::LBR_SELECT, msr::LBR_TOS].into_iter().chain([0x40, 0x60, 0x680, 0x6c0, 0xdc0].map(Msr)) {
            expect_absent_despite(g, register, 0, (!pmu.exists()).then_some(&bugs::RECORDS_OUTLIVE_PMU));
        }
    }
}

/// Software can write every record and the top of the stack, as a context switch does, and recording goes on from there.
#[case(needs = [OFFERED, WRITABLE])]
fn software_restores_records(pmu: &Pmu, g: &mut Guest) {
    const TOP: u32 = 5;
    let mut recorder = Recorder::start(pmu, g, Settings::EVERYTHING);
    recorder.rewind(g);
    // Newest first, for the reason in `records_outlast_a_gap`. Each value is an address, and a count of cycles too.
    let values: Vec<_> = (0..recorder.depth).flat_map(|age| recorder.registers_of(0, age)).zip(0x1000u64..).collect();
    values.iter().for_each(|&(register, value)| g.wrmsr(register, value));
    values.iter().for_each(|&(register, value)| drop(g.rdmsr(register).expect_eq(value, RECORDS)));
    let newest = if recorder.stack.is_architectural { 0 } else { TOP % u32::from(recorder.depth) };
    if !recorder.stack.is_architectural {
        g.wrmsr(msr::LBR_TOS, newest);
    }
    g.context("after one more jump");
    let taken = jumps(g, 1);
    let [added, restored] = &recorder.newest(g, 2)[..] else { return g.skip("needs two branch records") };
    added.expect(&taken[0], RECORDS);
    let written = values.iter().find(|(register, _)| register.0 == recorder.stack.source.0 + newest);
    restored.source.expect_eq(written.expect("every source was written").1, RECORDS);
    recorder.release(g);
}

/// IA32_LBR_DEPTH takes the enumerated depths and no others, and each write that it takes clears the records.
#[case(needs = [OFFERED, ARCHITECTURAL])]
fn depth_register(pmu: &Pmu, g: &mut Guest) {
    let recorder = Recorder::start(pmu, g, Settings::EVERYTHING);
    let depths: Vec<_> = recorder.stack.depths().collect();
    for depth in (0..=72).step_by(8).chain([1, 33]).filter(|depth| !depths.contains(depth)) {
        g.try_wrmsr(msr::LBR_DEPTH, depth).expect_gp(DEPTH);
    }
    // The first write repeats the depth that is set.
    for &depth in depths.iter().rev() {
        jumps(g, 2);
        g.wrmsr(msr::LBR_DEPTH, depth);
        g.context(format_args!("after a write of depth {depth}"));
        g.rdmsr(msr::LBR_DEPTH).expect_eq(depth.into(), DEPTH);
        recorder.stack.columns().into_iter().flatten().for_each(|first| drop(g.rdmsr(first).expect_eq(0, DEPTH)));
    }
    g.wrmsr(msr::LBR_DEPTH, recorder.depth);
    recorder.release(g);
}

/// IA32_LBR_CTL keeps the bits that CPUID enumerates, and any other bit raises #GP.
#[case(needs = [OFFERED, ARCHITECTURAL])]
fn control_reserved_bits(pmu: &Pmu, g: &mut Guest) {
    let filters = stack(pmu).filters;
    let rings = LbrControl::new().with_enable(true).with_os(filters.rings).with_user(filters.rings);
    let valid = rings.with_call_stack(filters.call_stack).with_classes(if filters.classes { 0x7f } else { 0 });
    for bit in set_bits(!valid.into_bits()) {
        g.try_wrmsr(msr::LBR_CTL, 1u64 << bit).expect_gp(basis::RESERVED_BITS);
    }
    for value in set_bits(valid.into()).map(|bit| 1u64 << bit).chain([0]) {
        g.wrmsr(msr::LBR_CTL, value);
        g.rdmsr(msr::LBR_CTL).expect_eq(value, RECORDS);
    }
}
