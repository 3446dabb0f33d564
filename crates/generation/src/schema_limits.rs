//! Checks a JSON schema before it is compiled. llguidance's compiler cannot be interrupted, and its time, memory and
//! stack grow faster than a schema's size.

use std::collections::HashMap;

use serde_json::{Map, Value};

const MAX_BYTES: usize = 256 << 10;
const MAX_PROPERTIES: usize = 1000;
/// At each key, the parser tracks all the optional properties that may still follow.
const MAX_OPTIONAL_PROPERTIES: usize = 200;
const MAX_DEPTH: usize = 256;
/// Subschemas and `enum` values, after intersections have been multiplied out.
const MAX_SIZE: f64 = 10_000.0;

/// Keywords whose value is a schema or a list of schemas, for other JSON values than the one at hand.
const NESTED: [&str; 4] = ["items", "prefixItems", "additionalItems", "additionalProperties"];
/// Keywords whose value has such a schema under each key.
const NESTED_BY_KEY: [&str; 2] = ["properties", "patternProperties"];

/// A limit that a schema exceeds.
#[derive(Clone, Debug, thiserror::Error)]
pub enum SchemaLimit {
    #[error("the schema is longer than {MAX_BYTES} bytes")]
    Bytes,
    #[error("the schema has more than {MAX_PROPERTIES} properties")]
    Properties,
    #[error("an object in the schema has more than {MAX_OPTIONAL_PROPERTIES} optional properties")]
    OptionalProperties,
    #[error("the schema is nested more than {MAX_DEPTH} deep, counting each $ref")]
    Depth,
    #[error("the schema has more than {MAX_SIZE} subschemas and enum values, once its intersections are expanded")]
    Size,
    #[error("the $ref {0:?} leads back to itself with no object or array between")]
    Cycle(String),
    #[error("the $ref {0:?} is not a JSON pointer to a part of this schema, such as #/$defs/name")]
    Reference(String),
}

/// Fails on the first limit that `schema` exceeds. Otherwise it returns the schema's cost, as a share of the greatest
/// that the limits allow.
pub fn check_schema(schema: &Value) -> Result<f64, SchemaLimit> {
    let bytes = schema.to_string().len();
    if bytes > MAX_BYTES {
        return Err(SchemaLimit::Bytes);
    }
    let mut walk = Walk { root: schema, targets: HashMap::new(), properties: 0, size: 0.0 };
    walk.reference("#", Place { depth: 0, nesting: 0 })?;
    // The time for an object grows with the square of its properties.
    let properties = (walk.properties as f64 / MAX_PROPERTIES as f64).powi(2);
    Ok(properties.max(walk.size / MAX_SIZE).max(bytes as f64 / MAX_BYTES as f64))
}

/// An estimate of what a subschema compiles to. A `$ref` counts as one, since its target is compiled once.
#[derive(Clone, Copy)]
struct Cost {
    size: f64,
    /// The most alternatives at any place within it. Those of intersected schemas multiply.
    alternatives: f64,
}

const LEAF: Cost = Cost { size: 1.0, alternatives: 1.0 };

#[derive(Clone, Copy)]
struct Place {
    /// Subschemas and references on the way here.
    depth: usize,
    /// The objects and arrays among those.
    nesting: usize,
}

#[derive(Clone, Copy)]
enum Target {
    Open { nesting: usize },
    Done(Cost),
}

struct Walk<'a> {
    root: &'a Value,
    targets: HashMap<&'a str, Target>,
    properties: usize,
    /// Of the targets that are done.
    size: f64,
}

impl<'a> Walk<'a> {
    fn reference(&mut self, reference: &'a str, place: Place) -> Result<Cost, SchemaLimit> {
        match self.targets.get(reference) {
            Some(&Target::Done(cost)) => return Ok(cost),
            Some(&Target::Open { nesting }) if nesting < place.nesting => return Ok(LEAF),
            Some(Target::Open { .. }) => return Err(SchemaLimit::Cycle(reference.into())),
            None => {}
        }
        let pointer = reference.strip_prefix('#').map(percent_encoding::percent_decode_str);
        let target = pointer.and_then(|pointer| self.root.pointer(&pointer.decode_utf8_lossy()));
        let target = target.ok_or_else(|| SchemaLimit::Reference(reference.into()))?;
        self.targets.insert(reference, Target::Open { nesting: place.nesting });
        let cost = self.schema(target, place)?;
        self.targets.insert(reference, Target::Done(cost));
        self.size += cost.size;
        if self.size > MAX_SIZE { Err(SchemaLimit::Size) } else { Ok(cost) }
    }

    fn schema(&mut self, schema: &'a Value, place: Place) -> Result<Cost, SchemaLimit> {
        let Some(keywords) = schema.as_object() else { return Ok(LEAF) };
        if place.depth >= MAX_DEPTH {
            return Err(SchemaLimit::Depth);
        }
        let place = Place { depth: place.depth + 1, ..place };
        // The value must fit all of these.
        let mut parts = Vec::from_iter(self.own_keywords(keywords, place)?);
        for member in items(&schema["allOf"]) {
            parts.push(self.part(member, place)?);
        }
        for options in [&schema["anyOf"], &schema["oneOf"]].into_iter().filter(|options| options.is_array()) {
            let mut union = Cost { size: 0.0, alternatives: 0.0 };
            for option in items(options) {
                let cost = self.schema(option, place)?;
                union = Cost { size: union.size + cost.size, alternatives: union.alternatives + cost.alternatives };
            }
            parts.push(Cost { alternatives: union.alternatives.max(1.0), ..union });
        }
        if let Some(reference) = schema["$ref"].as_str() {
            let target = self.reference(reference, place)?;
            parts.push(if parts.is_empty() { Cost { size: 1.0, ..target } } else { target });
        }
        // Each part is copied for every combination of the others' alternatives.
        let alternatives: f64 = parts.iter().map(|part| part.alternatives).product();
        let size = parts.iter().map(|part| part.size * alternatives / part.alternatives).sum::<f64>().max(1.0);
        if size > MAX_SIZE {
            Err(SchemaLimit::Size)
        } else {
            Ok(Cost { size, alternatives: alternatives.min(MAX_SIZE) })
        }
    }

    /// A member of `allOf`, into which the target of a `$ref` is copied.
    fn part(&mut self, member: &'a Value, place: Place) -> Result<Cost, SchemaLimit> {
        let cost = self.schema(member, place)?;
        let Some(reference) = member["$ref"].as_str() else { return Ok(cost) };
        Ok(Cost { size: cost.size.max(self.reference(reference, place)?.size), ..cost })
    }

    /// The cost of the nested schemas and the `enum`, if there are any.
    fn own_keywords(&mut self, keywords: &'a Map<String, Value>, place: Place) -> Result<Option<Cost>, SchemaLimit> {
        let get = |keyword| keywords.get(keyword).unwrap_or(&Value::Null);
        let properties = get("properties").as_object().map_or(0, Map::len);
        let required = items(get("required")).filter_map(Value::as_str);
        let declared = required.clone().filter(|name| get("properties").get(name).is_some()).count();
        self.properties += properties + (required.count() - declared);
        if self.properties > MAX_PROPERTIES {
            return Err(SchemaLimit::Properties);
        }
        if properties.saturating_sub(declared) > MAX_OPTIONAL_PROPERTIES {
            return Err(SchemaLimit::OptionalProperties);
        }

        let listed = NESTED.into_iter().map(get).flat_map(|value| match value {
            Value::Object(_) => std::slice::from_ref(value).iter(),
            _ => items(value),
        });
        let keyed = NESTED_BY_KEY.into_iter().filter_map(|keyword| get(keyword).as_object()).flat_map(Map::values);
        let mut cost = Cost { size: items(get("enum")).count() as f64, ..LEAF };
        for nested in listed.chain(keyed) {
            let nested = self.schema(nested, Place { nesting: place.nesting + 1, ..place })?;
            cost = Cost { size: cost.size + nested.size, alternatives: cost.alternatives.max(nested.alternatives) };
        }
        Ok((cost.size > 0.0).then_some(cost))
    }
}

fn items(list: &Value) -> std::slice::Iter<'_, Value> {
    list.as_array().map_or(&[][..], Vec::as_slice).iter()
}
