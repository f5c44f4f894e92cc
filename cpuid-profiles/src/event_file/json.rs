//! The JSON of an event file, as entries that borrow their text.

use std::borrow::Cow;
use std::fmt;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::{Error, Result};

#[derive(Deserialize)]
#[serde(untagged)]
enum Value<'a> {
    Text(#[serde(borrow)] Cow<'a, str>),
    Other(serde_json::Value),
}

#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

/// The fields of one entry, repeated ones included.
pub struct Entry<'a>(Vec<(Cow<'a, str>, Cow<'a, str>)>);

impl Entry<'_> {
    pub fn fields(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_ref(), value.trim()))
    }

    pub fn get(&self, wanted: &str) -> Option<&str> {
        self.0.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, value)| value.trim())
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Entry<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(EntryVisitor)
    }
}

struct EntryVisitor;

impl<'de> Visitor<'de> for EntryVisitor {
    type Value = Entry<'de>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an event")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut fields = Vec::new();
        while let Some((Name(name), value)) = map.next_entry()? {
            let text = match value {
                Value::Text(text) => text,
                Value::Other(serde_json::Value::Null) => Cow::default(),
                Value::Other(serde_json::Value::Bool(flag)) => u8::from(flag).to_string().into(),
                Value::Other(other) => other.to_string().into(),
            };
            fields.push((name, text));
        }
        Ok(Entry(fields))
    }
}

/// The entries of Linux's bare array, or of the `Events` in Intel's object. Any other object has none.
pub fn entries(text: &str) -> Result<Vec<Entry<'_>>> {
    #[derive(Deserialize)]
    struct Perfmon<'a> {
        #[serde(borrow, default, rename = "Events")]
        events: Vec<Entry<'a>>,
    }
    let entries = match text.trim_start().starts_with('{') {
        true => serde_json::from_str::<Perfmon>(text).map(|file| file.events),
        false => serde_json::from_str(text),
    };
    entries.map_err(|error| Error::Invalid(format!("not an event file in Intel's or Linux's JSON: {error}")))
}
