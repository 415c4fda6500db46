//! Builds a JSON patch of `add` operations, and the document as it then is.

use serde_json::{Value, json};

pub struct Patch {
    pub operations: Vec<Value>,
    pub document: Value,
}

fn pointer(path: &[&str]) -> String {
    path.iter().map(|part| format!("/{}", part.replace('~', "~0").replace('/', "~1"))).collect()
}

impl Patch {
    pub fn of(document: &Value) -> Self {
        Self { operations: Vec::new(), document: document.clone() }
    }

    /// The last part of the path is a key, an index, or `-` for an array's end. Absent parents are made.
    pub fn add(&mut self, path: &[&str], value: Value) {
        let [parents @ .., last] = path else { return };
        match (self.document.pointer_mut(&pointer(parents)), last.parse::<usize>()) {
            (Some(Value::Array(array)), index) => array.insert(index.unwrap_or(array.len()), value.clone()),
            (Some(Value::Object(object)), _) => drop(object.insert((*last).into(), value.clone())),
            (_, Err(_)) if *last != "-" => return self.add(parents, json!({*last: value})),
            _ => return self.add(parents, json!([value])),
        }
        self.operations.push(json!({"op": "add", "path": pointer(path), "value": value}));
    }

    pub fn annotate(&mut self, name: &str, value: &str) {
        self.add(&["metadata", "annotations", name], value.into());
    }
}
