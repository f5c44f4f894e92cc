//! Which variants of which cases a user asked for.

use pmucheck_cases::{Tier, selects};

use crate::result::Shard;

#[derive(Clone, Debug)]
pub struct Choice {
    /// Ids, or prefixes of ids in whole parts. None selects everything.
    pub filters: Vec<String>,
    pub tier: Tier,
    pub shard: Option<Shard>,
}

impl Choice {
    pub fn new(filters: impl IntoIterator<Item = impl Into<String>>, tier: Tier) -> Self {
        Self { filters: filters.into_iter().map(Into::into).collect(), tier, shard: None }
    }

    /// Whether all of the tier's variants of `case`, written `group.case`, are asked for.
    pub fn has_whole(&self, case: &str) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|filter| selects(filter, case))
    }

    /// The variants of `case` that are asked for by their full id, which works in any tier.
    pub fn variants_named<'a>(&'a self, case: &'a str) -> impl Iterator<Item = &'a str> {
        self.filters.iter().filter_map(move |filter| filter.strip_prefix(case)?.strip_prefix('.'))
    }

    /// By a hash, so that hosts agree on a variant's shard whatever else they have.
    pub fn is_in_shard(&self, id: &str) -> bool {
        self.shard.is_none_or(|Shard { index, count }| crc32fast::hash(id.as_bytes()) % count == index - 1)
    }
}
