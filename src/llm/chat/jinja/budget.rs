//! Bounds the memory and the time that a template's values cost.
//!
//! Work is counted in bytes copied. Whatever reads or makes a value pays first, so nothing large
//! is ever allocated on credit. Operators get here through `metering.rs`.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use minijinja::value::ValueKind;
use minijinja::{Error, Value};

use super::error::invalid;

const BASE_WORK: usize = 64 << 20;
/// What each byte of the messages and the other variables adds.
const WORK_PER_INPUT_BYTE: usize = 512;
/// The weight of an element of a list, or a key or value of a dict, beside its text.
pub(super) const ITEM_BYTES: usize = 64;
/// Going through a text by its characters, against copying it.
pub(super) const SLOW_PASS: usize = 16;
const MAX_DEPTH: usize = 64;
/// Rust's formatting, which MiniJinja passes it to, panics above 65,535.
const MAX_PRECISION: usize = 10_000;

/// How the work of a filter, a test or a method depends on the value that it is applied to.
#[derive(Clone, Copy)]
pub(super) enum Cost {
    /// It takes the value as a whole, or measures it.
    Glance,
    /// It goes through all of it.
    Linear,
    /// It uses its arguments once for each element or character, and does not look inside those.
    PerItem,
    /// Both of those.
    Product,
    Replace,
    Format,
    /// A number among its arguments says how much to add.
    Padding,
}

/// The work that a rendering may still do. Clones share it.
#[derive(Clone)]
pub(super) struct Budget {
    left: Arc<AtomicUsize>,
    whole: usize,
}

impl Budget {
    /// With the weight of the inputs.
    pub fn for_inputs<'v>(inputs: impl Iterator<Item = &'v Value>) -> Result<(Self, usize), Error> {
        let unlimited = Self::of(usize::MAX);
        let bytes = inputs.map(|input| unlimited.weigh(input, 1)).sum::<Result<usize, _>>()?;
        Ok((Self::of(bytes.saturating_mul(WORK_PER_INPUT_BYTE).saturating_add(BASE_WORK)), bytes))
    }

    fn of(whole: usize) -> Self {
        Self { left: Arc::new(whole.into()), whole }
    }

    pub fn spend(&self, count: usize, each: usize) -> Result<(), Error> {
        let left = self.left.load(Ordering::Relaxed).checked_sub(count.saturating_mul(each));
        let refusal = || invalid(format!("it handles more than {} bytes of values", self.whole));
        self.left.store(left.ok_or_else(refusal)?, Ordering::Relaxed);
        Ok(())
    }

    /// Pays for `passes` over all that is in a value, and returns its weight in bytes.
    pub fn weigh(&self, value: &Value, passes: usize) -> Result<usize, Error> {
        self.weigh_at(0, value, passes)
    }

    fn weigh_at(&self, depth: usize, value: &Value, passes: usize) -> Result<usize, Error> {
        if depth > MAX_DEPTH {
            return Err(invalid(format!("values nest more than {MAX_DEPTH} deep")));
        }
        check_constant(value)?;
        let mut weight = value.as_str().map_or(0, str::len) + ITEM_BYTES * usize::from(depth > 0);
        self.spend(weight, passes)?;
        if let ValueKind::Seq | ValueKind::Iterable | ValueKind::Map = value.kind() {
            for item in value.try_iter().into_iter().flatten() {
                weight += self.weigh_at(depth + 1, &item, passes)?;
                if value.kind() == ValueKind::Map {
                    weight += self.weigh_at(depth + 1, &value.get_item(&item)?, passes)?;
                }
            }
        }
        Ok(weight)
    }

    /// Pays for turning a value into text.
    pub fn print(&self, value: &Value) -> Result<(), Error> {
        self.weigh(value, if value.as_str().is_some() { 1 } else { SLOW_PASS }).map(drop)
    }

    /// Pays for finding a place in a value. A lazy sequence is worked out, once and for all.
    pub fn touch(&self, value: Value) -> Result<Value, Error> {
        self.spend(value.as_str().map_or(0, str::len), 1)?;
        if value.kind() != ValueKind::Iterable {
            return Ok(value);
        }
        let items = value.try_iter()?.map(|item| self.spend(1, ITEM_BYTES).map(|()| item));
        items.collect::<Result<Vec<_>, _>>().map(Value::from)
    }

    /// Pays for `run`, which applies something to `subject` and `arguments`, and for its result.
    pub fn call(
        &self,
        cost: Cost,
        subject: &Value,
        arguments: &[Value],
        run: impl FnOnce() -> Result<Value, Error>,
    ) -> Result<Value, Error> {
        let weights = arguments.iter().map(|argument| self.weigh(argument, SLOW_PASS));
        let weight = weights.sum::<Result<usize, _>>()?;
        let text = subject.as_str();
        match cost {
            Cost::Glance => drop(self.touch(subject.clone())?),
            Cost::PerItem => self.spend(self.count(subject)?, ITEM_BYTES)?,
            _ => drop(self.weigh(subject, SLOW_PASS)?),
        }
        // At worst, anything is taken as its text, with every character escaped.
        let length = || text.map_or_else(|| self.weigh(subject, 1).map(|n| 8 * n), |t| Ok(t.len()));
        match cost {
            Cost::Glance | Cost::Linear => {}
            Cost::PerItem | Cost::Product => self.spend(self.count(subject)?, weight)?,
            Cost::Replace => match text.zip(arguments.first().and_then(Value::as_str)) {
                Some((text, old)) => self.spend(text.matches(old).count(), weight)?,
                None => self.spend(length()?, weight)?,
            },
            Cost::Format => {
                let text = text.unwrap_or_default();
                let largest = |text: &str| {
                    let numbers = text.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse);
                    numbers.max().unwrap_or(0_usize)
                };
                let leading =
                    |text: &str| text.split(|c: char| !c.is_ascii_digit()).next().map(largest);
                if text.split('.').skip(1).any(|after| leading(after) > Some(MAX_PRECISION)) {
                    return Err(invalid(format!("a precision is more than {MAX_PRECISION}")));
                }
                let field = largest(text).saturating_add(weight + ITEM_BYTES);
                self.spend(text.matches(['%', '{']).count() * SLOW_PASS, field)?;
            }
            Cost::Padding => {
                let width = arguments.iter().map(largest_number).max().unwrap_or(0);
                let lines = text.map_or_else(length, |text| Ok(text.matches('\n').count()))?;
                self.spend(lines + ITEM_BYTES, width)?;
            }
        }
        let result = self.touch(run()?)?;
        if !matches!(cost, Cost::Glance) && result.kind() == ValueKind::Seq {
            self.spend(result.len().unwrap_or(0), ITEM_BYTES)?;
        }
        Ok(result)
    }

    /// A bound on the elements or characters of a value.
    pub fn count(&self, value: &Value) -> Result<usize, Error> {
        let value = self.touch(value.clone())?;
        Ok(value.as_str().map(str::len).or_else(|| value.len()).unwrap_or(0))
    }
}

/// A namespace or a loop could grow after it was weighed, or come to hold itself and never be freed.
pub(super) fn check_constant(value: &Value) -> Result<(), Error> {
    let rust_type = value.as_object().map_or("", |object| object.type_name());
    if rust_type.ends_with("::Namespace") || rust_type.ends_with("::Loop") {
        return Err(invalid("a namespace or a loop is used as data".into()));
    }
    Ok(())
}

/// Of an argument, or of the named arguments that it holds.
fn largest_number(argument: &Value) -> usize {
    let pairs = argument.as_object().and_then(|object| object.try_iter_pairs());
    let values = pairs.into_iter().flatten().map(|(_, value)| value).chain([argument.clone()]);
    values.filter_map(|value| usize::try_from(value).ok()).max().unwrap_or(0)
}
