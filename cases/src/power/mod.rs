//! The cases for POWER. Each file lists its own in `CASES`, and a case's doc comment is its claim.
//!
//! A case that makes the claim of an x86 case has that case's name.

/// The [`Case`] for the function `$function`, which builds its only variant or else returns its `variants`.
macro_rules! case {
    ($group:ident, $function:ident) => {
        case!($group, $function, || vec![("base", $function)])
    };
    ($group:ident, $function:ident, variants) => {
        case!($group, $function, $function)
    };
    ($group:ident, $function:ident, $variants:expr) => {{
        let path = concat!(module_path!(), "::", stringify!($function));
        let title = $crate::Title::new($crate::Group::$group, stringify!($function), path);
        $crate::power::Case { title, variants: $variants }
    }};
}

mod access;
mod events;
mod freeze;
mod history;
mod measure;
mod overflow;

use pmucheck_guest::power::{Guest, Payload, StuckBits};
use pmucheck_profiles::power::Pmu;

use crate::{Group, Title};

type Build = fn(&Pmu, &mut Guest);
type Variants = Vec<(&'static str, Build)>;

struct Case {
    title: Title,
    variants: fn() -> Variants,
}

const TOPICS: [&[Case]; 5] = [events::CASES, freeze::CASES, access::CASES, overflow::CASES, history::CASES];

#[derive(Clone, Copy)]
pub struct Variant {
    pub title: Title,
    /// The last part of its id.
    pub name: &'static str,
    build: Build,
}

impl Variant {
    pub fn id(&self) -> String {
        format!("{}.{}", self.title, self.name)
    }

    /// The payload, with a seeded `fault` in it if one is given, or the requirement that is not met.
    pub fn payload(&self, pmu: &Pmu, fault: Option<StuckBits>) -> Result<Payload, String> {
        let mut guest = Guest::new(fault);
        (self.build)(pmu, &mut guest);
        guest.finish()
    }
}

/// Every variant of every case, by group.
pub fn variants() -> impl Iterator<Item = Variant> {
    let in_group = |&group| TOPICS.into_iter().flatten().filter(move |case| case.title.group == group);
    Group::ALL.iter().flat_map(in_group).flat_map(|&Case { title, variants }| {
        variants().into_iter().map(move |(name, build)| Variant { title, name, build })
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use pmucheck_profiles::Profile;

    #[test]
    fn every_variant_has_a_claim_an_id_of_its_own_and_checks_on_some_cpu() {
        let profiles = ["power9", "power10"].map(|name| Profile::load(name).unwrap());
        let mut ids = HashSet::new();
        for variant in super::variants() {
            let id = variant.id();
            assert!(variant.title.claim().ends_with('.'), "{id} needs a doc comment");
            let payloads = profiles.iter().filter_map(|profile| variant.payload(profile.power().unwrap(), None).ok());
            assert!(payloads.map(|payload| payload.expectations.list.len()).min() > Some(0), "{id} checks nothing");
            assert!(ids.insert(id.clone()), "{id} is there twice");
        }
    }
}
