//! The properties of a JSON schema, which become a table's columns.

use std::collections::HashSet;

use serde_json::Value;

/// The names of an object's properties, in the schema's order. A schema that allows several kinds of object gives the
/// names of them all.
pub fn properties(schema: &str) -> Vec<String> {
    let root: Value = serde_json::from_str(schema).unwrap_or_default();
    let (mut names, mut followed, mut pending) = (Vec::new(), HashSet::new(), vec![&root]);
    while let Some(schema) = pending.pop() {
        names.extend(schema["properties"].as_object().into_iter().flat_map(|own| own.keys().cloned()));
        let parts = ["allOf", "anyOf", "oneOf"].into_iter().filter_map(|keyword| schema[keyword].as_array());
        pending.extend(parts.flatten().rev());
        let pointer = schema["$ref"].as_str().filter(|&pointer| followed.insert(pointer));
        pending.extend(pointer.and_then(|pointer| root.pointer(pointer.strip_prefix('#')?)));
    }
    let mut seen = HashSet::new();
    names.retain(|name| seen.insert(name.clone()));
    names
}
