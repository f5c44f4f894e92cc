//! The host's work is not counted.

use super::support::*;

/// Under FCH, counts across hypercalls hold the guest's own instructions and none of the host's.
#[case]
fn counts_hold_across_exits(pmu: &Pmu, g: &mut Guest) {
    const CALLS: u32 = 20;
    program_instructions(pmu, g);
    let calls = |g: &mut Guest, heavy| g.repeat(if heavy { 2 * CALLS } else { CALLS }, Guest::hypercall);
    let (counts, work) = contrast(g, [Pmc::FIRST, Pmc::INSTRUCTIONS], calls);
    for count in counts {
        // The `sc` itself may count on either side.
        count.expect_within(work.instructions - u64::from(CALLS)..=work.instructions, MMCR0);
    }
}
