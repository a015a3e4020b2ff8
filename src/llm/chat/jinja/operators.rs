//! Operators with Python's meaning. Each pays for its work first.

use minijinja::value::ValueKind;
use minijinja::{Error, Value};

use super::budget::{Budget, Cost, ITEM_BYTES, SLOW_PASS};
use super::error::invalid;
use super::{format, python};

impl Budget {
    /// Python's `+`.
    pub fn add(&self, left: Value, right: Value) -> Result<Value, Error> {
        let (left, right) = (self.touch(left)?, self.touch(right)?);
        let impossible = || invalid(format!("cannot add {} and {}", left.kind(), right.kind()));
        if left.as_str().is_some() && right.as_str().is_some() {
            if !left.is_safe() && !right.is_safe() {
                return Ok(format!("{left}{right}").into());
            }
            // Jinja2 escapes what is added to text that is marked as safe.
            self.spend(self.count(&left)? + self.count(&right)?, SLOW_PASS)?;
            let [left, right] = [python::escape(&left)?, python::escape(&right)?];
            Ok(Value::from_safe_string(format!("{left}{right}")))
        } else if left.kind() == ValueKind::Seq && right.kind() == ValueKind::Seq {
            self.spend(self.count(&left)? + self.count(&right)?, size_of::<Value>())?;
            let items: Vec<_> = left.try_iter()?.chain(right.try_iter()?).collect();
            Ok(if python::is_tuple(&left) { python::tuple(items) } else { items.into() })
        } else if is_number(&left) && is_number(&right) {
            match whole(&left).zip(whole(&right)) {
                Some((a, b)) => a.checked_add(b).map(integer).ok_or_else(impossible),
                None => Ok(Value::from(real(&left)? + real(&right)?)),
            }
        } else {
            Err(impossible())
        }
    }

    /// Jinja2's `~`.
    pub fn concat(&self, values: &[Value]) -> Result<String, Error> {
        values.iter().map(|value| self.print(value).and_then(|()| python::str(value))).collect()
    }

    /// Python's `*`.
    pub fn times(&self, left: Value, right: Value) -> Result<Value, Error> {
        let (value, factor) = if is_number(&right) { (left, right) } else { (right, left) };
        let kinds = format!("{} by {}", value.kind(), factor.kind());
        let impossible = || invalid(format!("cannot multiply {kinds}"));
        if is_number(&value) && is_number(&factor) {
            return match whole(&value).zip(whole(&factor)) {
                Some((a, b)) => a.checked_mul(b).map(integer).ok_or_else(impossible),
                None => Ok(Value::from(real(&value)? * real(&factor)?)),
            };
        }

        let copies = whole(&factor).ok_or_else(impossible)?.max(0);
        let (copies, value) = (copies.try_into().unwrap_or(usize::MAX), self.touch(value)?);
        if let Some(text) = value.as_str() {
            self.spend(copies, text.len().max(1))?;
            return Ok(text.repeat(copies).into());
        }
        let len = value.len().filter(|_| value.kind() == ValueKind::Seq).ok_or_else(impossible)?;
        self.spend(copies.saturating_add(1), len * ITEM_BYTES)?;
        let items: Vec<_> = value.try_iter()?.collect();
        Ok(items.into_iter().cycle().take(len * copies).collect())
    }

    /// Python's `%`, whose result has the sign of the divisor.
    pub fn modulo(&self, left: Value, right: Value) -> Result<Value, Error> {
        if let Some(text) = left.as_str() {
            let run = || format::percent(text, &right).map(Value::from);
            return self.call(Cost::Format, &left, std::slice::from_ref(&right), run);
        } else if !right.is_true() {
            return Err(invalid("division by zero".into()));
        } else if !is_number(&left) || !is_number(&right) {
            return Err(invalid(format!("cannot divide {} by {}", left.kind(), right.kind())));
        } else if let Some((a, b)) = whole(&left).zip(whole(&right)) {
            let rest = a.wrapping_rem(b);
            return Ok(integer(if rest != 0 && (rest < 0) != (b < 0) { rest + b } else { rest }));
        }
        let (a, b) = (real(&left)?, real(&right)?);
        let rest = a % b;
        Ok(if rest != 0.0 && (rest < 0.0) != (b < 0.0) { rest + b } else { rest }.into())
    }

    /// Python's `value[start:stop:step]`.
    pub fn slice(&self, value: Value, bounds: [Option<i64>; 3]) -> Result<Value, Error> {
        let value = self.touch(value)?;
        if let Some(text) = value.as_str() {
            self.spend(text.len(), SLOW_PASS)?;
            let chars: Vec<_> = text.chars().collect();
            return Ok(
                String::from_iter(positions(chars.len(), bounds)?.map(|at| chars[at])).into()
            );
        }
        let len = match value.kind() {
            ValueKind::Seq | ValueKind::Undefined | ValueKind::None => value.len().unwrap_or(0),
            kind => return Err(invalid(format!("a {kind} cannot be sliced"))),
        };
        let item = |at| self.spend(1, ITEM_BYTES).and_then(|()| value.get_item_by_index(at));
        let items = positions(len, bounds)?.map(item).collect::<Result<Vec<_>, _>>()?;
        Ok(if python::is_tuple(&value) { python::tuple(items) } else { items.into() })
    }
}

fn is_number(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Number | ValueKind::Bool)
}

fn whole(number: &Value) -> Option<i128> {
    match number.kind() {
        ValueKind::Bool => Some(i128::from(number.is_true())),
        _ => i128::try_from(number.clone()).ok().filter(|_| number.is_integer()),
    }
}

fn real(number: &Value) -> Result<f64, Error> {
    whole(number).map_or_else(|| number.clone().try_into(), |n| Ok(n as f64))
}

fn integer(number: i128) -> Value {
    i64::try_from(number).map_or_else(|_| number.into(), Value::from)
}

fn positions(
    len: usize,
    [start, stop, step]: [Option<i64>; 3],
) -> Result<impl Iterator<Item = usize>, Error> {
    let (len, step) = (len as i64, step.unwrap_or(1));
    let (first, end) = match step {
        0 => return Err(invalid("a slice's step is 0".into())),
        1.. => (0, len),
        _ => (len - 1, -1),
    };
    let place =
        |at: i64| (if at < 0 { at + len } else { at }).clamp(first.min(end), first.max(end));
    let (start, stop) = (start.map_or(first, place), stop.map_or(end, place));
    let all = std::iter::successors(Some(start), move |at| at.checked_add(step));
    Ok(all.take_while(move |at| stop.cmp(at) == step.cmp(&0)).map(|at| at as usize))
}
