//! A deserializer that goes on after a mistake, so that all are found at once.
//!
//! The type being read says which keys and which kind of scalar it wants.

use super::{File, child, nearest};
use serde::de::value::{Error, MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Deserializer, IntoDeserializer, Visitor};
use serde_json::Value;
use std::cell::RefCell;

/// Scalars that were read as another type than they have, by place.
type Corrections = Vec<(String, Value)>;

pub fn read<T: DeserializeOwned>(
    file: &File,
    value: &Value,
    pointer: &str,
    knows_all_keys: bool,
) -> (Option<T>, Corrections) {
    let corrections = RefCell::default();
    let read = T::deserialize(Probe {
        file,
        value,
        pointer: pointer.into(),
        knows_all_keys,
        corrections: &corrections,
    });
    if let (Err(error), true) = (&read, knows_all_keys) {
        file.mistake(pointer, error.to_string());
    }
    (read.ok(), corrections.into_inner())
}

struct Probe<'a> {
    file: &'a File,
    value: &'a Value,
    pointer: String,
    knows_all_keys: bool,
    corrections: &'a RefCell<Corrections>,
}

impl<'a> Probe<'a> {
    fn within(&self, key: impl ToString, value: &'a Value) -> Self {
        Self { value, pointer: child(&self.pointer, key), ..*self }
    }

    fn expected(&self, what: &str) {
        let key = self.pointer.rsplit('/').find(|part| part.parse::<usize>().is_err()).unwrap_or("");
        let subject = match self.pointer.ends_with(key) {
            _ if key.is_empty() => "this".into(),
            true => format!("`{}`", key.replace("~1", "/")),
            false => format!("each of `{key}`"),
        };
        self.file.mistake(&self.pointer, format!("{subject} must be {what}"));
    }

    fn scalar<T: Into<Value> + Clone + Default>(&self, what: &str, read: Option<T>) -> T {
        match &read {
            None => self.expected(what),
            Some(read) if *self.value == read.clone().into() => {}
            Some(read) => self.corrections.borrow_mut().push((self.pointer.clone(), read.clone().into())),
        }
        read.unwrap_or_default()
    }

    fn text(&self) -> Option<String> {
        let spot = self.file.spots.get(&self.pointer).filter(|_| self.file.at(&self.pointer) == self.value);
        match self.value {
            Value::String(text) => Some(text.clone()),
            Value::Number(_) | Value::Bool(_) => {
                spot.and_then(|spot| spot.spelling.clone()).or(Some(self.value.to_string()))
            }
            _ => None,
        }
    }

    fn number<T: std::str::FromStr>(&self) -> Option<T> {
        self.value.as_str().map_or(self.value.to_string(), str::to_owned).trim().parse().ok()
    }
}

impl<'de> IntoDeserializer<'de> for Probe<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

macro_rules! numbers {
    ($($method:ident => $visit:ident, $what:literal;)*) => {
        $(fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            visitor.$visit(self.scalar($what, self.number()))
        })*
    };
}

impl<'de> Deserializer<'de> for Probe<'_> {
    type Error = Error;

    numbers! {
        deserialize_i32 => visit_i32, "a whole number";
        deserialize_i64 => visit_i64, "a whole number";
        deserialize_u16 => visit_u16, "a whole number from 0 to 65535";
        deserialize_u32 => visit_u32, "a whole number from 0 to 4294967295";
    }

    serde::forward_to_deserialize_any! {
        i8 i16 u8 u64 f32 f64 char bytes byte_buf unit unit_struct tuple tuple_struct enum identifier ignored_any
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.value.clone().deserialize_any(visitor).map_err(serde::de::Error::custom)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let flag = self.value.as_bool().or_else(|| self.value.as_str()?.to_lowercase().parse().ok());
        visitor.visit_bool(self.scalar("true or false", flag))
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_string(self.scalar("a single value", self.text()))
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.value.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if !self.value.is_array() && !self.value.is_null() {
            self.expected("a list");
        }
        let items = self.value.as_array().into_iter().flatten().enumerate();
        visitor.visit_seq(SeqDeserializer::new(items.map(|(index, item)| self.within(index, item))))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if !self.value.is_object() && !self.value.is_null() {
            self.expected("a map of keys to values");
        }
        let entries = self.value.as_object().into_iter().flatten();
        visitor.visit_map(MapDeserializer::new(
            entries.map(|(key, value)| (key.as_str(), self.within(key, value))),
        ))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        valid: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let keys = self.value.as_object().into_iter().flat_map(|object| object.keys());
        for key in keys.filter(|key| !valid.contains(&key.as_str())) {
            // `x-` keys are a common home for anchors.
            let is_wrong = |&(edits, _): &(usize, &str)| match self.knows_all_keys {
                true => !key.starts_with("x-"),
                false => edits <= 1 + usize::from(key.len() > 7),
            };
            if let Some((_, near)) = nearest(key, valid.iter().copied()).filter(is_wrong) {
                let message = format!("`{key}` is not a key here; the nearest is `{near}`");
                self.file.mistake(&child(&self.pointer, key), message);
            }
        }
        self.deserialize_map(visitor)
    }
}
