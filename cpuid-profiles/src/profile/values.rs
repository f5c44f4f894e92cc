//! The kinds of value in an x86 profile. In a message, `{key}` stands for the key that holds the value.

use serde::{Deserialize, Serialize, Serializer};
use toml::Value;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(try_from = "Value")]
pub struct Flag(pub bool);

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(try_from = "Value")]
pub struct Number<const MOST: u8>(pub u8);

/// A number that is written in hexadecimal.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(try_from = "Value")]
pub struct Hex<const MOST: u32>(pub u32);

pub fn number_up_to<T: TryFrom<i64> + PartialOrd>(value: &Value, most: T) -> Option<T> {
    T::try_from(value.as_integer()?).ok().filter(|number| *number <= most)
}

impl TryFrom<Value> for Flag {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        value.as_bool().map(Self).ok_or("`{key}` must be true or false")
    }
}

impl<const MOST: u8> TryFrom<Value> for Number<MOST> {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        number_up_to(&value, MOST).map(Self).ok_or_else(|| format!("`{{key}}` must be a number from 0 to {MOST}"))
    }
}

impl<const MOST: u32> TryFrom<Value> for Hex<MOST> {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        number_up_to(&value, MOST).map(Self).ok_or_else(|| format!("`{{key}}` must be a number from 0 to {MOST:#x}"))
    }
}

/// serde has no hexadecimal numbers, so this is a string until [`rows`] takes its quotes off.
impl<const MOST: u32> Serialize for Hex<MOST> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:#x}", self.0))
    }
}

/// The keys of a section in the order of their declaration, each with its value as TOML.
pub fn rows(section: &impl Serialize) -> Vec<(String, String)> {
    let text = toml::to_string(section).expect("a section is plain data");
    let pairs = text.lines().filter_map(|line| line.split_once(" = "));
    pairs.map(|(key, value)| (key.to_owned(), value.trim_matches('"').to_owned())).collect()
}
