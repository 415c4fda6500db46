//! A JSON object of mostly numbers, in a quarter of the room that a map takes. A run has one for each GPU.

use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Number, Value};
use std::borrow::Cow;

/// In the order in which they were added.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(from = "Map<String, Value>")]
pub struct Figures(Vec<(Cow<'static, str>, Figure)>);

#[derive(Debug, Clone, Serialize)]
#[serde(untagged)]
enum Figure {
    Null,
    Number(Number),
    Other(Box<Value>),
}

impl Figures {
    /// Null if there is none.
    pub fn get(&self, key: &str) -> Value {
        match self.0.iter().find(|(name, _)| name == key) {
            None | Some((_, Figure::Null)) => Value::Null,
            Some((_, Figure::Number(number))) => number.clone().into(),
            Some((_, Figure::Other(value))) => (**value).clone(),
        }
    }
}

impl<Key: Into<Cow<'static, str>>> FromIterator<(Key, Value)> for Figures {
    fn from_iter<Pairs: IntoIterator<Item = (Key, Value)>>(pairs: Pairs) -> Self {
        let figure = |value| match value {
            Value::Null => Figure::Null,
            Value::Number(number) => Figure::Number(number),
            other => Figure::Other(other.into()),
        };
        let mut figures = Vec::from_iter(pairs.into_iter().map(|(key, value)| (key.into(), figure(value))));
        figures.shrink_to_fit();
        Self(figures)
    }
}

impl From<Map<String, Value>> for Figures {
    fn from(map: Map<String, Value>) -> Self {
        map.into_iter().collect()
    }
}

impl Serialize for Figures {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, figure)| (key, figure)))
    }
}

#[cfg(test)]
mod tests {
    use crate::result::GpuResult;

    #[test]
    fn a_gpu_is_written_as_it_was_read() {
        let text =
            r#"{"uuid":"a","name":null,"node":"n","xids":[],"z":1,"b":null,"w":2.0,"v":"5.1","later":[{}]}"#;
        let gpu: GpuResult = serde_json::from_str(text).unwrap();
        assert_eq!(serde_json::to_string(&gpu).unwrap(), text);
        assert_eq!((gpu.figures.get("w"), gpu.figures.get("v")), (2.0.into(), "5.1".into()));
    }
}
