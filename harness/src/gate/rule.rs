//! Which fields of a configuration decide that some variants of a case come out differently from the rest.

use std::collections::BTreeSet;
use std::fmt;

use pmucheck_cases::is_bitmap;
use serde::{Deserialize, Serialize};

use crate::result::CaseResult;

/// More values than this are no explanation.
const LISTED_VALUES: usize = 4;

/// A test of one field. In a baseline of format 1 it is written as it is shown: `version is 2 to 4`, `fixed_mask has 0x4`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Condition {
    field: String,
    test: Option<Predicate>,
    /// It holds for a variant that leaves the field as the profile has it.
    or_unset: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Predicate {
    OneOf(BTreeSet<u64>),
    Between(u64, u64),
    HasBits(u64),
    LacksBits(u64),
}

pub(crate) fn value_in_words(field: &str, value: u64) -> String {
    if is_bitmap(field) { format!("{value:#x}") } else { value.to_string() }
}

impl Condition {
    pub fn holds_for(&self, result: &CaseResult) -> bool {
        let Some(value) = result.configuration.get(&self.field) else { return self.or_unset };
        self.test.as_ref().is_some_and(|test| match test {
            Predicate::OneOf(values) => values.contains(value),
            Predicate::Between(least, most) => (least..=most).contains(&value),
            Predicate::HasBits(bits) => value & bits == *bits,
            Predicate::LacksBits(bits) => value & bits == 0,
        })
    }

    /// The narrowest conditions on `field` that hold for all of `members`, the most telling first.
    fn candidates(field: &str, members: &[&CaseResult]) -> Vec<Self> {
        let values: BTreeSet<u64> =
            members.iter().filter_map(|result| result.configuration.get(field).copied()).collect();
        let or_unset = members.iter().any(|result| !result.configuration.contains_key(field));
        let condition = |test| Self { field: field.to_owned(), test, or_unset };
        let Some((&least, &most)) = values.first().zip(values.last()) else { return vec![condition(None)] };
        let mut tests = Vec::new();
        if is_bitmap(field) && values.len() > 1 {
            let (in_all, in_any) = values.iter().fold((u64::MAX, 0), |(all, any), value| (all & value, any | value));
            let in_none = !in_any & pmucheck_profiles::low_bits(64 - in_any.leading_zeros() + 1);
            if in_all != 0 {
                tests.push(Predicate::HasBits(in_all));
            }
            if in_none != 0 {
                tests.push(Predicate::LacksBits(in_none));
            }
        }
        if values.len() > 2 {
            tests.push(Predicate::Between(least, most));
        }
        if values.len() <= LISTED_VALUES {
            tests.push(Predicate::OneOf(values));
        }
        tests.into_iter().map(Some).map(condition).collect()
    }

    /// Drops from a test for clear bits those that tell none of `others` apart.
    fn trimmed_for(mut self, others: &[&CaseResult]) -> Self {
        if let Some(Predicate::LacksBits(bits)) = &mut self.test {
            let in_use = others
                .iter()
                .filter_map(|result| result.configuration.get(&self.field))
                .fold(0, |any, value| any | value);
            *bits &= in_use;
        }
        self
    }

    fn parse(text: &str) -> Option<Self> {
        let number = |text: &str| match text.strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16).ok(),
            None => text.parse().ok(),
        };
        let (field, rest) = text.split_once(' ')?;
        let (rest, or_unset) = rest.strip_suffix(" or unset").map_or((rest, rest == "is unset"), |rest| (rest, true));
        let test = match rest.split_once(' ')? {
            ("is", "unset") => None,
            ("has", bits) => Some(Predicate::HasBits(number(bits)?)),
            ("lacks", bits) => Some(Predicate::LacksBits(number(bits)?)),
            ("is", values) => Some(match values.split_once(" to ") {
                Some((least, most)) => Predicate::Between(number(least)?, number(most)?),
                None => Predicate::OneOf(values.split(" or ").map(number).collect::<Option<_>>()?),
            }),
            _ => return None,
        };
        Some(Self { field: field.to_owned(), test, or_unset })
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (field, shown) = (&self.field, |value: &u64| value_in_words(&self.field, *value));
        match &self.test {
            None => return write!(f, "{field} is unset"),
            Some(Predicate::OneOf(values)) => {
                write!(f, "{field} is {}", values.iter().map(shown).collect::<Vec<_>>().join(" or "))
            }
            Some(Predicate::Between(least, most)) => write!(f, "{field} is {} to {}", shown(least), shown(most)),
            Some(Predicate::HasBits(bits)) => write!(f, "{field} has {bits:#x}"),
            Some(Predicate::LacksBits(bits)) => write!(f, "{field} lacks {bits:#x}"),
        }?;
        f.write_str(if self.or_unset { " or unset" } else { "" })
    }
}

impl TryFrom<String> for Condition {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::parse(&text)
            .ok_or(format!("{text:?} is not a condition such as \"version is 2 to 4\" or \"fixed_mask has 0x4\""))
    }
}

impl From<Condition> for String {
    fn from(condition: Condition) -> Self {
        condition.to_string()
    }
}

/// Conditions that all hold for some variants.
pub struct Rule {
    pub conditions: Vec<Condition>,
    /// They do not all hold for any of the other variants.
    pub exact: bool,
}

impl Rule {
    /// Takes, again and again, the condition that rules out most of the `others` that are left.
    pub fn separating(members: &[&CaseResult], mut others: Vec<&CaseResult>) -> Self {
        let fields: BTreeSet<_> =
            members.iter().chain(&others).flat_map(|result| result.configuration.keys()).collect();
        let mut candidates: Vec<_> =
            fields.into_iter().flat_map(|field| Condition::candidates(field, members)).collect();
        let mut conditions = Vec::new();
        loop {
            let left = |condition: &Condition| others.iter().filter(|result| condition.holds_for(result)).count();
            let best = candidates.iter().map(left).enumerate().min_by_key(|&(_, left)| left);
            let Some((index, _)) = best.filter(|&(_, left)| left < others.len()) else {
                conditions.sort();
                return Self { conditions, exact: others.is_empty() };
            };
            let condition = candidates.remove(index).trimmed_for(&others);
            others.retain(|result| condition.holds_for(result));
            conditions.push(condition);
        }
    }
}
