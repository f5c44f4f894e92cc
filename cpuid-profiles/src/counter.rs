//! Names for the counters of a core PMU.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display)]
pub enum Counter {
    #[strum(to_string = "gp{0}")]
    General(u8),
    #[strum(to_string = "fixed{0}")]
    Fixed(u8),
}

impl Counter {
    pub const fn index(self) -> u8 {
        let (Self::General(index) | Self::Fixed(index)) = self;
        index
    }

    pub const fn is_fixed(self) -> bool {
        matches!(self, Self::Fixed(_))
    }

    /// This counter's bit, as a mask, in the global control and status registers.
    pub const fn global_bit(self) -> u64 {
        match self {
            Self::General(index) => 1 << index,
            Self::Fixed(index) => 1 << (32 + index),
        }
    }
}
