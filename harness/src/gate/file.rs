//! Reading a baseline of any format, within limits, and writing the newest.

use std::collections::HashSet;
use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use toml_parser::lexer::TokenKind;

use super::baseline::{Baseline, SCHEMA, Section};
use crate::result::Status;
use crate::text::one_line;

const MAX_BYTES: u64 = 16 << 20;
/// Parsing takes memory for each token, and much more for each table. A recorded baseline of the largest size has fewer.
const MAX_TOKENS: usize = 3_000_000;
const MAX_TABLES_AND_LISTS: usize = 200_000;
/// How much of the parser's message is shown, since it quotes the file.
const MESSAGE_CHARS: usize = 300;

const HEADER: &str = "\
# Written by `pmucheck baseline`. The host must offer all under [section.offered]. Every variant of every case
# under [section.cases] must run and pass, unless a [[section.expect]] entry says otherwise.
";

impl fmt::Display for Baseline {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{HEADER}{}", toml::to_string_pretty(self).map_err(|_| fmt::Error)?)
    }
}

fn check_size(text: &str) -> Result<()> {
    let mut opened = 0;
    for (index, token) in toml_parser::Source::new(text).lex().enumerate() {
        if matches!(token.kind(), TokenKind::Dot | TokenKind::LeftCurlyBracket | TokenKind::LeftSquareBracket) {
            opened += 1;
        }
        ensure!(index < MAX_TOKENS, "it has more than the limit of {MAX_TOKENS} TOML tokens");
        ensure!(
            opened <= MAX_TABLES_AND_LISTS,
            "it has more than the limit of {MAX_TABLES_AND_LISTS} tables and lists"
        );
    }
    Ok(())
}

fn mistake(text: &str, error: &toml::de::Error) -> anyhow::Error {
    let offset = error.span().map_or(0, |span| span.start);
    let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
    anyhow!("line {line}: {}", one_line(&String::from_iter(error.message().chars().take(MESSAGE_CHARS))))
}

impl Baseline {
    pub fn load(path: &Path) -> Result<Self> {
        let read = || Self::parse(&pmucheck_profiles::read_text(path, MAX_BYTES)?);
        read().with_context(|| format!("cannot use {} as a baseline", path.display()))
    }

    /// Format 2 only adds keys to format 1, whose sections get the defaults that say what they lack.
    pub fn parse(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            schema: u32,
        }
        ensure!(!text.trim_start().starts_with('{'), "it is JSON; `pmucheck baseline` makes a baseline from a report");
        check_size(text)?;
        let Versioned { schema } = toml::from_str(text).map_err(|error| mistake(text, &error))?;
        ensure!(
            (1..=SCHEMA).contains(&schema),
            "it has schema {schema}, and this pmucheck reads schemas 1 to {SCHEMA}"
        );
        let Self { sections, .. } = toml::from_str(text).map_err(|error| mistake(text, &error))?;
        ensure!(!sections.is_empty(), "it has no section");
        let mut setups = HashSet::new();
        for section in &sections {
            ensure!(setups.insert(&section.setup), "it has two sections for {}", section.setup);
            validate(section).with_context(|| format!("in the section for {}", section.setup))?;
        }
        Ok(Self { schema: SCHEMA, sections })
    }
}

fn validate(section: &Section) -> Result<()> {
    ensure!(!section.cases.is_empty(), "no case is listed");
    for entry in &section.entries {
        ensure!(entry.status != Status::Error, "an error cannot be expected");
        if let Some(case) = entry.cases.iter().find(|case| !section.cases.contains_key(*case)) {
            bail!("{case:?} has an entry, but is not under [section.cases]");
        }
    }
    Ok(())
}
