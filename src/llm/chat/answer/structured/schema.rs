//! Prepares JSON schemas for `llguidance`, and reads those of arguments that are not JSON.

use std::collections::HashSet;

use serde_json::{Map, Value as Json, json};

use super::lark::{ANY, literal};
use crate::{Error, Result};

/// A space, or a line break and an indent. It is bounded, so that a model cannot loop in it.
const WHITESPACE: &str = r" |\n{1,2}[ \t]{0,64}";
/// Each item up to `minItems` or `maxItems` becomes a rule.
const MAX_COUNT: u64 = 10_000;
const MAX_DEPTH: usize = 64;
const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];
const ANNOTATIONS: &str = "$schema $id $comment $defs definitions title description default \
    examples deprecated readOnly writeOnly";

/// A schema as it is given to `llguidance`, which refuses the keywords that it cannot enforce.
pub fn prepare(schema: &Json) -> Result<Json> {
    let mut schema = match schema {
        Json::Bool(true) => json!({}),
        Json::Object(_) => schema.clone(),
        _ => return Err(Error::Invalid("a JSON schema must be an object or true".into())),
    };
    simplify(&mut schema, 0)?;
    schema["x-guidance"] = json!({"whitespace_pattern": WHITESPACE});
    Ok(schema)
}

fn simplify(schema: &mut Json, depth: usize) -> Result<()> {
    if depth > MAX_DEPTH {
        return Err(Error::Invalid(format!("a JSON schema is nested more than {MAX_DEPTH} deep")));
    }
    let Json::Object(schema) = schema else { return Ok(()) };
    schema.retain(|key, value| match key.as_str() {
        // Under an old draft, newer keywords would be skipped instead of enforced or refused.
        "$schema" => false,
        // Generators of schemas write these, and every value meets them.
        "uniqueItems" => *value != false,
        "propertyNames" => *value != json!({"type": "string"}),
        _ => true,
    });
    for (key, value) in schema {
        match (key.as_str(), value) {
            ("minItems" | "maxItems", count) if count.as_f64() > Some(MAX_COUNT as f64) => {
                return Err(Error::Invalid(format!("a schema's `{key}` is above {MAX_COUNT}")));
            }
            ("const" | "enum" | "default" | "examples", _) => {}
            ("properties" | "patternProperties" | "$defs" | "definitions", Json::Object(all)) => {
                all.values_mut().try_for_each(|one| simplify(one, depth + 1))?;
            }
            (_, Json::Array(all)) => all.iter_mut().try_for_each(|one| simplify(one, depth + 1))?,
            (_, one) => simplify(one, depth + 1)?,
        }
    }
    Ok(())
}

/// The keyword that cannot be enforced in some format of calls.
pub type Unenforced = String;

/// One argument, in a format that writes each by itself.
pub struct Argument<'a> {
    /// `None` stands for any number of arguments with any names.
    pub key: Option<&'a str>,
    pub is_required: bool,
    schema: &'a Json,
    root: &'a Json,
}

/// The arguments that a prepared schema lists, in its order.
pub fn arguments(root: &Json) -> Result<Vec<Argument<'_>>, Unenforced> {
    only(root, &["type", "properties", "required", "additionalProperties", "x-guidance"])?;
    let required = HashSet::<&str>::from_iter(listed(root, "required").filter_map(Json::as_str));
    if required.iter().any(|&key| root["properties"].get(key).is_none()) {
        return Err("required".into());
    }
    Ok(match (root["properties"].as_object(), root.get("additionalProperties")) {
        (Some(properties), _) => Vec::from_iter(properties.iter().map(|(key, schema)| Argument {
            key: Some(key),
            is_required: required.contains(key.as_str()),
            schema,
            root,
        })),
        (None, Some(Json::Bool(false))) => Vec::new(),
        (None, None | Some(Json::Bool(true))) => {
            vec![Argument { key: None, is_required: false, schema: &Json::Bool(true), root }]
        }
        (None, Some(_)) => return Err("additionalProperties".into()),
    })
}

impl<'a> Argument<'a> {
    /// Its schema as one that stands alone.
    pub fn json(&self) -> Result<Json, Unenforced> {
        let mut schema = json!({"allOf": [self.schema], "x-guidance": self.root["x-guidance"]});
        let is_needed = has_reference(self.schema, &|_| true);
        for key in DEFINITIONS.into_iter().filter(|key| is_needed && self.root.get(key).is_some()) {
            schema[key] = self.root[key].clone();
        }
        let is_outside = |path: &str| !DEFINITIONS.contains(&path.split('/').nth(1).unwrap_or(""));
        if has_reference(&schema, &is_outside) { Err("$ref".into()) } else { Ok(schema) }
    }

    /// A terminal for its values as bare text, or `None` if none of them is a string. With
    /// `is_typed`, the parser gives the text a type by the schema; otherwise it stays a string.
    pub fn text(&self, is_typed: bool) -> Result<Option<String>, Unenforced> {
        let mut cases = Vec::new();
        self.add_cases(self.schema, &mut cases, &mut 256)?;
        let has_type = |case: &Json, name: &str| match &case["type"] {
            Json::Null => true,
            kind => kind == name || listed(case, "type").any(|kind| kind == name),
        };
        let values = |case: &'a Json| {
            let mut values = Vec::from_iter(listed(case, "enum").chain(case.get("const")));
            values.retain(|value| !value.is_string() || has_type(case, "string"));
            (case.get("enum").or(case.get("const")).is_some()).then_some(values)
        };
        let has_strings = |case: &&'a Json| match values(case) {
            Some(values) => values.iter().any(|value| value.is_string()),
            None => has_type(case, "string"),
        };
        if !cases.iter().any(has_strings) {
            return Ok(None);
        }
        let mut choices = Vec::new();
        for case in cases.into_iter().filter(|case| is_typed || has_strings(case)) {
            if let Some(values) = values(case) {
                only(case, &["type", if case.get("enum").is_some() { "enum" } else { "const" }])?;
                choices.extend(values.into_iter().filter_map(|value| match value {
                    Json::String(text) => Some(literal(text)),
                    _ => is_typed.then(|| literal(&value.to_string())),
                }));
                continue;
            }
            only(case, &["type", "minLength", "maxLength"])?;
            if has_type(case, "string") {
                let [least, most] = ["minLength", "maxLength"].map(|key| case[key].as_u64());
                choices.push(match (least, most.map(|most| most.to_string())) {
                    (None, None) => ANY.to_owned(),
                    (_, most) => {
                        format!("/(?s:.{{{},{}}})/", least.unwrap_or(0), most.unwrap_or_default())
                    }
                });
            }
            choices.extend((is_typed && has_type(case, "null")).then(|| literal("null")));
        }
        Ok(Some(choices.join(" | ")))
    }

    /// Follows references and `anyOf`, for at most `steps` steps.
    fn add_cases(
        &self,
        schema: &'a Json,
        cases: &mut Vec<&'a Json>,
        steps: &mut usize,
    ) -> Result<(), Unenforced> {
        *steps = steps.checked_sub(1).ok_or("$ref")?;
        if let Some(reference) = schema["$ref"].as_str() {
            only(schema, &["$ref"])?;
            let target = reference.strip_prefix('#').and_then(|path| self.root.pointer(path));
            self.add_cases(target.ok_or("$ref")?, cases, steps)
        } else if schema["anyOf"].is_array() {
            only(schema, &["anyOf"])?;
            listed(schema, "anyOf").try_for_each(|one| self.add_cases(one, cases, steps))
        } else {
            cases.extend(Some(schema).filter(|&schema| *schema != false));
            Ok(())
        }
    }
}

fn listed<'a>(schema: &'a Json, key: &str) -> impl Iterator<Item = &'a Json> + use<'a> {
    schema[key].as_array().into_iter().flatten()
}

/// Fails with the first keyword that is neither one of `known` nor an annotation.
fn only(schema: &Json, known: &[&str]) -> Result<(), Unenforced> {
    let mut keys = schema.as_object().into_iter().flat_map(Map::keys);
    let is_known = |key: &str| known.contains(&key) || ANNOTATIONS.split(' ').any(|it| it == key);
    keys.find(|key| !is_known(key)).map_or(Ok(()), |key| Err(key.clone()))
}

fn has_reference(schema: &Json, is_wanted: &impl Fn(&str) -> bool) -> bool {
    match schema {
        Json::Array(all) => all.iter().any(|one| has_reference(one, is_wanted)),
        Json::Object(all) => {
            schema["$ref"].as_str().is_some_and(is_wanted)
                || all.values().any(|one| has_reference(one, is_wanted))
        }
        _ => false,
    }
}
