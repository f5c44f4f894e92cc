//! The x86 cases as a boot image, and the replay of its log.

mod contents;
mod environment;
mod machine;
mod options;
mod replay;
mod report;
#[cfg(test)]
mod tests;

pub use self::contents::{Contents, of_cpuid, of_survey};
pub use self::environment::Environment;
pub use self::machine::SurveyedMachine;
pub use self::options::ImageOptions;
pub use self::replay::replay;
pub use self::report::{reports_in, without_escapes};

const VERSION: &str = env!("CARGO_PKG_VERSION");
