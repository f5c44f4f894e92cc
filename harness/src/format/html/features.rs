//! The features that the cases bear on.

use pmucheck_cases::{Group, selects};

/// A row of the table of features, other than an event or a counter.
pub(super) struct Feature {
    pub name: &'static str,
    /// Groups and cases. A case that some feature names belongs to that feature, and not to its group's.
    cases: &'static [&'static str],
    /// The keys of the gaps that say that it is withheld.
    pub gaps: &'static [&'static str],
    /// The version of Intel's PMU that brought it.
    pub version: Option<u32>,
    /// Its cases also pass where it is absent.
    pub is_optional: bool,
}

const fn feature(name: &'static str, cases: &'static [&'static str]) -> Feature {
    Feature { name, cases, gaps: &[], version: None, is_optional: false }
}

impl Feature {
    const fn withheld_as(self, gaps: &'static [&'static str]) -> Self {
        Self { gaps, ..self }
    }

    const fn since(self, version: u32) -> Self {
        Self { version: Some(version), ..self }
    }

    const fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }

    pub fn has(&self, case: &str) -> bool {
        let is_named = || FEATURES.iter().any(|feature| feature.cases.contains(&case));
        self.cases.contains(&case) || self.cases.iter().any(|group| selects(group, case)) && !is_named()
    }
}

/// The one event whose case also passes where what it counts is absent.
pub(super) const OPTIONAL_EVENT: &str = "events.lbr_inserts";

/// The cases that can pass without their feature at work, as by touching only its registers. They can still fail it.
pub(super) const NO_WITNESSES: [&str; 5] = [
    // With no host, it sees only a halt.
    "isolation.host_work_is_not_counted",
    "lbr.control_reserved_bits",
    "lbr.depth_register",
    "nested.global_ctrl_loads_without_pmu",
    "pebs.registers_take_valid_values",
];

pub(super) const FEATURES: &[Feature] = &[
    feature("Overflow and PMIs", &["overflow"]),
    feature("Counting by ring", &["rings"]),
    feature("RDPMC", &["rdpmc"]),
    feature("Control and counter registers", &["registers"]),
    feature("Enumeration in CPUID", &["enumeration"]),
    feature(
        "Refusing what is not offered",
        &[
            "disabled",
            "enumeration.other_registers_are_absent",
            "enumeration.version_zero_has_no_controls",
            "enumeration.aliases_need_version_6",
            "enumeration.amd_absent_counters",
            "enumeration.amd_uncore_needs_enumeration",
            "lbr.absent_unless_offered",
            "pebs.absent_unless_offered",
        ],
    ),
    feature("Counting together and without loss", &["isolation"]),
    feature(
        "Isolation from host and other vCPUs",
        &[
            "isolation.host_work_is_not_counted",
            "isolation.vcpus_are_separate",
            "isolation.vms_are_separate",
            "isolation.overflow_stays_on_its_vcpu",
        ],
    ),
    feature("Event and MSR filters", &["filter"]),
    feature("The VMM's access to the PMU", &["state"]),
    feature(
        "Migration",
        &[
            "state.registers_survive_migration",
            "state.counts_continue_after_migration",
            "state.pending_overflow_survives_migration",
            "state.armed_counters_overflow_after_migration",
        ],
    ),
    feature("Nested virtualization", &["nested"]),
    feature("LBR", &["lbr"]).withheld_as(&["lbr", "architectural_lbr"]),
    feature("PEBS", &["pebs"]).withheld_as(&["pebs"]),
    feature("Full-width writes", &["registers.full_width_write_too_wide"]).withheld_as(&["full_width_writes"]),
    feature("AnyThread", &["registers.any_thread"]).withheld_as(&["any_thread"]).optional(),
    feature("TSX filters", &["registers.transaction_bits_outside_transactions"]).withheld_as(&["tsx"]),
    feature("Setting status bits", &["registers.status_bits_can_be_set"]).since(4).optional(),
    feature("PERF_GLOBAL_INUSE", &["registers.in_use_follows_controls"]).since(4).optional(),
    feature("Version 6's MSR aliases", &["registers.aliases_hold_one_value", "registers.aliases_drive_a_counter"])
        .since(6),
    feature("CPUID leaf 0x23", &["enumeration.extended_leaf_includes_leaf_0xa"]).withheld_as(&["extended"]).optional(),
    feature("Second unit mask", &["registers.second_unit_mask"]).withheld_as(&["umask2"]).optional(),
    feature("Equality flag", &["registers.equality_flag"]).withheld_as(&["equal_flag"]).optional(),
    feature("L3 counters' registers", &["registers.amd_l3_fields_hold"]).withheld_as(&["l3_counters"]),
    feature("Data-fabric counters' registers", &["registers.amd_fabric_fields_hold"]).withheld_as(&["fabric_counters"]),
];

/// Each case of this group is a row by itself.
pub(super) fn is_event(case: &str) -> bool {
    selects(Group::Events.name(), case)
}

#[test]
fn each_case_is_an_event_or_has_one_feature_and_each_feature_names_only_cases() {
    let cases: Vec<_> = pmucheck_cases::cases().map(ToString::to_string).collect();
    for case in &cases {
        assert_eq!(FEATURES.iter().filter(|feature| feature.has(case)).count(), usize::from(!is_event(case)), "{case}");
    }
    for name in FEATURES.iter().flat_map(|feature| feature.cases).chain([&OPTIONAL_EVENT]).chain(&NO_WITNESSES) {
        assert!(cases.iter().any(|case| selects(name, case)), "{name}");
    }
}
