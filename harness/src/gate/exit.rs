//! Exit codes. None is 2, which kselftest reads as an expected failure.

use std::process::ExitCode;

/// Marks an error as the harness's or the host's, not the user's.
#[derive(Debug, thiserror::Error)]
#[error("the backend broke")]
pub struct Broken;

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
    /// An error that a backend or the operating system caused is never the user's, whatever context it has gained.
    /// Code that knows a failed system call to be the user's mistake, as with a path that does not exist, says so in
    /// an error of its own.
    pub fn of_error(error: &anyhow::Error) -> Self {
        let is_systems = |cause: &(dyn std::error::Error + 'static)| {
            cause.is::<std::io::Error>()
                || cause.is::<rustix::io::Errno>()
                || cause.is::<std::fmt::Error>()
                || cause.is::<crate::output::WriteError>()
                || matches!(cause.downcast_ref(), Some(pmucheck_profiles::Error::Unreadable(_)))
                || matches!(cause.downcast_ref(), Some(crate::plan::NoPayload::Panicked(_)))
        };
        if error.is::<Broken>() || error.chain().any(is_systems) { Self::Error } else { Self::Usage }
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
