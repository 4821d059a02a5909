//! Mends or refuses the JSON schemas that llguidance would refuse needlessly, or would accept and then break or exhaust
//! its stack or memory on.

mod calls;
mod redundant;

use std::collections::HashMap;

pub(super) use calls::call_grammar;
use percent_encoding::percent_decode_str;
use redundant::remove_redundant_keywords;
use serde_json::{Map, Value};

use crate::encoding::MIB;
use crate::error::{Result, fail};

const MAX_SOURCE_KIB: usize = 256;
pub(super) const MAX_PROPERTIES: usize = 1000;
/// The limits on a schema's depth and size once each `$ref` is written out.
const MAX_LEVELS: usize = 256;
const MAX_MIB: usize = 8;
/// llguidance holds numbers as f64, which is exact for the integers below this.
const LARGEST_INTEGER: f64 = (1u64 << 53) as f64;

/// The keywords that narrow what a schema allows.
#[rustfmt::skip]
const CONSTRAINING: [&str; 32] = [
    "type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "not", "if", "format", "pattern", "minLength",
    "maxLength", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "items", "prefixItems",
    "additionalItems", "minItems", "maxItems", "uniqueItems", "contains", "properties", "patternProperties",
    "additionalProperties", "propertyNames", "required", "minProperties", "maxProperties",
];

pub(super) fn prepare(schema: &mut Value) -> Result<()> {
    remove_redundant_keywords(schema);
    narrow_bounds(schema, Role::Schema)?;
    Walk { root: schema, targets: HashMap::new() }.measure(schema, Role::Schema, 0).map(drop)
}

/// A schema's text without its indentation, if that makes it shorter. The limit on a schema's size applies to this.
pub(super) fn compact(text: &str) -> Option<String> {
    let compact = serde_json::from_str::<Value>(text).ok()?.to_string();
    (compact.len() < text.len()).then_some(compact)
}

/// Refuses the source of a constraint, or of `tools`, if it is too large to compile. JSON's indentation does not count.
pub(super) fn check_size(option: &str, source: &str) -> Result<()> {
    let fits = |source: &str| source.len() <= MAX_SOURCE_KIB << 10;
    let is_json = ["json_schema", "tools"].contains(&option);
    if fits(source) || (is_json && compact(source).is_some_and(|compacted| fits(&compacted))) {
        return Ok(());
    }
    fail!(Settings, "`{option}` is larger than the limit of {MAX_SOURCE_KIB} KiB")
}

/// What a `$ref` points to, if it is a pointer into the schema itself.
fn target<'a>(root: &'a Value, reference: &str) -> Option<&'a Value> {
    root.pointer(&percent_decode_str(reference.strip_prefix('#')?).decode_utf8_lossy())
}

/// The names in a schema that allows anything although it is not empty. JSON Schema ignores words that it does not know.
pub fn idle_keywords(schema: &str) -> Option<String> {
    let members: Map<String, Value> = serde_json::from_str(schema).ok()?;
    let names = Vec::from_iter(members.keys().map(String::as_str));
    (!names.is_empty() && !names.iter().any(|name| CONSTRAINING.contains(name))).then(|| names.join(", "))
}

/// Clamps a bound as wide as a 64-bit integer's to one that llguidance can compile.
fn narrow_bounds(value: &mut Value, role: Role) -> Result<()> {
    for item in value.as_array_mut().into_iter().flatten() {
        narrow_bounds(item, role)?;
    }
    for (name, member) in value.as_object_mut().into_iter().flatten() {
        let outwards = match (role, name.as_str()) {
            (Role::Schema, "maximum" | "exclusiveMaximum") => 1,
            (Role::Schema, "minimum" | "exclusiveMinimum") => -1,
            _ => 0,
        };
        match member.as_f64().map(|bound| bound * outwards as f64) {
            Some(reach) if reach <= -LARGEST_INTEGER => {
                fail!(Settings, "`json_schema` has the {name} {member}, which is too large; make it a string")
            }
            Some(reach) if reach >= i64::MAX as f64 => *member = (outwards * (LARGEST_INTEGER as i64 - 1)).into(),
            _ => narrow_bounds(member, role.of_member(name))?,
        }
    }
    Ok(())
}

/// What a part of the document is, since a property or a constant may be called `$ref` too.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Schema,
    NamedSchemas,
    Constant,
    Annotation,
}

impl Role {
    fn of_member(self, name: &str) -> Self {
        match (self, name) {
            (Self::Schema, "properties" | "patternProperties" | "$defs" | "definitions") => Self::NamedSchemas,
            (Self::Schema, "dependencies" | "dependentSchemas" | "dependentRequired") => Self::NamedSchemas,
            (Self::Schema, "const" | "enum") => Self::Constant,
            (Self::Schema, "default" | "examples") => Self::Annotation,
            (Self::NamedSchemas, _) => Self::Schema,
            _ => self,
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Extent {
    bytes: usize,
    levels: usize,
}

struct Walk<'a> {
    root: &'a Value,
    /// The extent of each `$ref`'s target. One that is still being measured counts as nothing, which ends a cycle.
    targets: HashMap<&'a str, Extent>,
}

impl<'a> Walk<'a> {
    fn measure(&mut self, value: &'a Value, role: Role, level: usize) -> Result<Extent> {
        refuse_deep(level)?;
        let mut own = Extent { bytes: 2, levels: 0 };
        let mut add = |name: &str, part: Extent| {
            own = Extent { bytes: own.bytes + name.len() + part.bytes, levels: own.levels.max(part.levels + 1) };
            refuse_large(own.bytes)?;
            refuse_deep(level + own.levels)
        };
        match value {
            Value::Object(members) => {
                if role == Role::Schema {
                    check_object_keywords(members)?;
                }
                for (name, member) in members {
                    match member.as_str().filter(|_| role == Role::Schema && name == "$ref") {
                        Some(reference) => add(name, self.follow(reference, level + 1)?)?,
                        None => add(name, self.measure(member, role.of_member(name), level + 1)?)?,
                    }
                }
            }
            Value::Array(items) => items.iter().try_for_each(|item| add("", self.measure(item, role, level + 1)?))?,
            Value::String(text) => own.bytes += text.len(),
            Value::Number(number)
                if role == Role::Constant && number.as_f64().map(f64::abs) >= Some(LARGEST_INTEGER) =>
            {
                fail!(
                    Settings,
                    "`json_schema` has {number} in a const or an enum, which is too large; make it a string"
                )
            }
            _ => {}
        }
        Ok(own)
    }

    fn follow(&mut self, reference: &'a str, level: usize) -> Result<Extent> {
        if let Some(&extent) = self.targets.get(reference) {
            return Ok(extent);
        }
        let Some(target) = target(self.root, reference) else {
            fail!(
                Settings,
                "`json_schema` has the $ref {reference:.100?}; point into the schema itself, as in #/$defs/name"
            );
        };
        self.targets.insert(reference, Extent::default());
        let extent = self.measure(target, Role::Schema, level)?;
        self.targets.insert(reference, extent);
        Ok(extent)
    }
}

fn refuse_large(bytes: usize) -> Result<()> {
    if bytes > MAX_MIB * MIB {
        fail!(Settings, "`json_schema` passes the limit of {MAX_MIB} MiB once each $ref is written out");
    }
    Ok(())
}

fn refuse_deep(levels: usize) -> Result<()> {
    if levels > MAX_LEVELS {
        fail!(Settings, "`json_schema` passes the limit of {MAX_LEVELS} levels once each $ref is written out");
    }
    Ok(())
}

fn check_object_keywords(schema: &Map<String, Value>) -> Result<()> {
    let required = schema.get("required").and_then(Value::as_array).map_or(0, Vec::len);
    if schema.get("properties").and_then(Value::as_object).map_or(0, Map::len).max(required) > MAX_PROPERTIES {
        fail!(Settings, "`json_schema` has an object past the limit of {MAX_PROPERTIES} properties");
    }
    // A grammar cannot keep a free name from coming twice.
    if schema.get("minProperties").and_then(Value::as_f64) > Some(required.max(1) as f64) {
        fail!(Settings, "`json_schema` has a minProperties that cannot be enforced; list the names in required");
    }
    Ok(())
}
