//! Exit codes. None is 2, which kselftest reads as an expected failure.

use std::process::ExitCode;

use crate::output::WriteError;

/// How a command ends. Of several, the greatest wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exit {
    Pass,
    NothingChecked,
    /// The harness or its surroundings broke, or the run was interrupted.
    Error,
    /// A guest hung. That is an error, but `git bisect` is to blame the commit.
    Hang,
    /// The only regressions are of the harness or its surroundings. That is red, but does not blame a commit.
    RegressionToError,
    Failure,
    Usage,
}

impl Exit {
    /// Lost output is the surroundings' fault. Any other error is one of usage or input.
    pub fn of_error(error: &anyhow::Error) -> Self {
        if error.is::<WriteError>() { Self::Error } else { Self::Usage }
    }

    /// `git bisect run` takes 4, 64 and 70 for "bad", so with `bisect` they become its "cannot tell".
    pub fn number(self, bisect: bool) -> u8 {
        match self {
            Self::Pass => 0,
            Self::Failure => 1,
            Self::Hang if bisect => 1,
            _ if bisect => 125,
            Self::RegressionToError => 1,
            Self::NothingChecked => 4,
            Self::Usage => 64,
            Self::Error | Self::Hang => 70,
        }
    }

    pub fn code(self, bisect: bool) -> ExitCode {
        self.number(bisect).into()
    }
}
