//! A TOML table whose mistakes are shown with their lines.

use std::fmt::Display;

use serde::Serialize;
use serde::de::{DeserializeOwned, IntoDeserializer};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::values::rows;
use crate::{Error, Result};

pub struct Table<'a> {
    text: &'a str,
    offset: usize,
    entries: DeTable<'a>,
}

fn located(text: &str, error: &toml::de::Error) -> Error {
    Error::at(text, error.span().unwrap_or_default().start, error.message())
}

impl<'a> Table<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let entries = DeTable::parse(text).map_err(|error| located(text, &error))?.into_inner();
        Ok(Self { text, offset: 0, entries })
    }

    /// A mistake in the line of `key`, or in the table's first line if it has no such key.
    pub fn mistake(&self, key: &str, message: impl Display) -> Error {
        Error::at(self.text, self.entries.get_key_value(key).map_or(self.offset, |(key, _)| key.span().start), message)
    }

    /// A mistake in one item of a list, which may run over several lines.
    pub fn mistake_in(&self, value: &Spanned<toml::Value>, message: impl Display) -> Error {
        Error::at(self.text, value.span().start, message)
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(|key| key.get_ref().as_ref())
    }

    pub fn has(&self, key: &str) -> bool {
        self.entries.contains_key(key)
    }

    /// Refuses any key but those in `known`.
    pub fn allow(&self, known: &[impl AsRef<str>]) -> Result<()> {
        let known: Vec<_> = known.iter().map(AsRef::as_ref).collect();
        match self.keys().find(|key| !known.contains(key)) {
            Some(key) => Err(self.mistake(key, format!("unknown key {key:?}; the keys here are {}", known.join(", ")))),
            None => Ok(()),
        }
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let read = |value: &Spanned<DeValue>| T::deserialize(value.clone().into_deserializer());
        self.entries.get(key).map(read).transpose().map_err(|error| located(self.text, &error))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.mistake(key, format!("`{key}` is missing")))
    }

    pub fn require_all(&self, keys: &[&str]) -> Result<()> {
        keys.iter().try_for_each(|key| self.require::<toml::Value>(key).map(drop))
    }

    /// The whole table as a `T`. It may have the keys of `T` and `others`.
    pub fn read<T: Default + Serialize + DeserializeOwned>(&self, others: &[&str]) -> Result<T> {
        let own = rows(&T::default());
        self.allow(&others.iter().copied().chain(own.iter().map(|(key, _)| key.as_str())).collect::<Vec<_>>())?;
        let table = Spanned::new(self.offset..self.offset, DeValue::Table(self.entries.clone()));
        T::deserialize(table.into_deserializer()).map_err(|error| {
            let start = error.span().unwrap_or_default().start;
            let entry = self.entries.iter().find(|(_, value)| value.span().contains(&start));
            let key = entry.map_or("", |(key, _)| key.get_ref());
            self.mistake(key, error.message().replacen("`{key}`", &format!("`{key}`"), 1))
        })
    }

    pub fn table(&self, key: &str) -> Result<Option<Self>> {
        let Some(value) = self.entries.get(key) else { return Ok(None) };
        match value.get_ref() {
            DeValue::Table(entries) => Ok(Some(Self { offset: value.span().start, entries: entries.clone(), ..*self })),
            _ => Err(self.mistake(key, format!("`{key}` must be a table, as in [{key}]"))),
        }
    }
}
