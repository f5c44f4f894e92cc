//! A run as the page shows it.

use std::collections::BTreeSet;

use indexmap::IndexMap;

use super::cpu;
use super::markup::text;
use crate::gate::Verdict;
use crate::result::{BackendKind, CaseResult, Report, Status, group_by};

/// What stood in for the hardware.
#[derive(Clone, Copy, PartialEq, Eq, Hash, strum::Display)]
pub(super) enum StandIn {
    Model,
    Lab,
    Tcg,
}

pub(super) struct Run<'a> {
    pub verdict: &'a Verdict<'a>,
    pub report: &'a Report,
    /// Its place on the page, from 1.
    pub number: usize,
    /// The user's label, or else its number.
    pub name: String,
    pub cpu: String,
    /// The results by case, without the skips of another vendor's cases.
    pub cases: IndexMap<&'a str, Vec<&'a CaseResult>>,
    /// The cases that a whole run on this vendor's CPU has. There are none for another architecture.
    pub catalogue: BTreeSet<String>,
}

impl<'a> Run<'a> {
    pub fn all(verdicts: &[&'a Verdict<'a>]) -> Vec<Self> {
        let reports: Vec<_> = verdicts.iter().map(|verdict| verdict.report).collect();
        let of_any_vendor = cpu::cases_for(None);
        let run = |(&verdict, number): (&&'a Verdict, usize)| {
            let report = verdict.report;
            let mut cases = group_by(&report.results, CaseResult::case);
            let mut catalogue = BTreeSet::new();
            if let Some(vendor) = cpu::vendor(&report.host) {
                catalogue = cpu::cases_for(Some(vendor));
                cases.retain(|&case, results| {
                    let is_foreign = of_any_vendor.contains(case) && !catalogue.contains(case);
                    !is_foreign || results.iter().any(|result| result.status != Status::Skip)
                });
            }
            let name = report.label.clone().unwrap_or(format!("Run {number}"));
            Self { verdict, report, number, name, cpu: cpu::name(&report.host, &reports), cases, catalogue }
        };
        verdicts.iter().zip(1..).map(run).collect()
    }

    pub fn results(&self) -> impl Iterator<Item = &'a CaseResult> + Clone {
        self.cases.values().flatten().copied()
    }

    /// Its name, leading to its findings.
    pub fn link(&self) -> String {
        format!("<a href='#run{}'>{}</a>", self.number, text(&self.name))
    }

    pub fn day(&self) -> Option<&'a str> {
        self.report.date.as_deref()?.split('T').next()
    }

    pub fn stand_in(&self) -> Option<StandIn> {
        match self.report.backend {
            BackendKind::Model => Some(StandIn::Model),
            _ if self.report.host.lab => Some(StandIn::Lab),
            // A POWER CPU's name ends in QEMU's accelerator.
            BackendKind::Qemu if self.report.host.cpu.ends_with("-tcg") => Some(StandIn::Tcg),
            _ => None,
        }
    }
}
