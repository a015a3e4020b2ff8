//! The filters, tests, functions and methods that a template can use, each with its cost.

use std::fmt::Write as _;
use std::slice::from_ref;

use minijinja::value::{FunctionArgs, FunctionResult, Kwargs, Rest, ValueKind, from_args};
use minijinja::{Environment, Error, State, Value, filters, functions, tests};
use minijinja_contrib::pycompat;

use super::budget::{Budget, Cost, check_constant};
use super::error::invalid;
use super::{format, python};

/// Pairs each function with its cost and its names, which are separated by spaces.
macro_rules! table {
    ($($cost:ident: $($names:literal => $function:expr),+;)+) => {
        [$($((Cost::$cost, $names, Value::from_function($function)),)+)+]
    };
}

/// An environment in which nothing works without paying `budget`.
pub(super) fn environment<'a>(budget: &Budget) -> Environment<'a> {
    let mut environment = Environment::empty();
    let paid = |cost, function: &Value| {
        let (budget, function) = (budget.clone(), function.clone());
        move |state: &State, Rest(all): Rest<Value>| {
            let (subject, arguments) = all.split_first().unwrap_or((&Value::UNDEFINED, &[]));
            budget.call(cost, subject, arguments, || function.call(state, &all))
        }
    };
    for (cost, names, filter) in filter_table() {
        names.split(' ').for_each(|name| environment.add_filter(name, paid(cost, &filter)));
    }
    for (cost, names, test) in test_table() {
        for name in names.split(' ') {
            let test = paid(cost, &test);
            environment.add_test(name, move |state: &State, all: Rest<Value>| {
                test(state, all).map(|answer| answer.is_true())
            });
        }
    }
    for (cost, name, function) in function_table() {
        environment.add_function(name, paid(cost, &function));
    }
    add_operators(&mut environment, budget);

    let [for_methods, for_output] = [(); 2].map(|()| budget.clone());
    environment.set_unknown_method_callback(move |state, value, name, arguments| {
        let run = || method(state, value, name, arguments);
        match (name, arguments) {
            ("join", [items]) => for_methods.call(Cost::Product, items, from_ref(value), run),
            _ => for_methods.call(method_cost(name), value, arguments, run),
        }
    });
    environment.set_formatter(move |output, _, value| {
        for_output.print(value)?;
        Ok(output.write_str(&python::str(value)?)?)
    });
    environment
}

/// What `metering.rs` and `source.rs` write into a template.
fn add_operators(environment: &mut Environment, budget: &Budget) {
    let [spend, touch, read, add, concat, times, modulo, slice] = [(); 8].map(|()| budget.clone());
    environment.add_filter("_spend", move |bytes: usize| spend.spend(bytes, 1));
    environment.add_filter("_touch", move |value: Value| touch.touch(value));
    environment.add_filter("_store", |value: Value| check_constant(&value).map(|()| value));
    environment.add_filter("_add", move |left: Value, right: Value| add.add(left, right));
    environment.add_filter("_read", move |value: Value, passes: usize| {
        let value = read.touch(value)?;
        read.weigh(&value, passes.max(1)).map(|_| value)
    });
    environment.add_filter("_times", move |left: Value, right: Value| times.times(left, right));
    environment.add_filter("_modulo", move |left: Value, right: Value| modulo.modulo(left, right));
    environment.add_filter("_concat", move |values: Rest<Value>| concat.concat(&values));
    environment.add_filter("_tuple", |items: Vec<Value>| python::tuple(items));
    type Bound = Option<i64>;
    environment.add_filter(
        "_slice",
        move |value: Value, start: Bound, stop: Bound, step: Bound| {
            slice.slice(value, [start, stop, step])
        },
    );
}

fn filter_table() -> impl IntoIterator<Item = (Cost, &'static str, Value)> {
    use filters::{
        abs, attr, batch, bool, capitalize, default, dictsort, first, float, groupby, indent, int,
        items, last, length, lines, list, lower, map, max, min, reject, rejectattr, replace,
        reverse, round, safe, select, selectattr, slice, sort, split, sum, title, trim, unique,
        upper,
    };
    // Where MiniJinja's answer is not Python's.
    let len = |value: &Value| if value.is_undefined() { Ok(0) } else { length(value) };
    let pairs = |value: &Value| {
        if value.is_undefined() { Ok(Vec::new()) } else { python::tuples(items(value)?) }
    };
    let sorted_pairs = |value: &Value, named: Kwargs| python::tuples(dictsort(value, named)?);
    let percent = |text: &Value, Rest(values): Rest<Value>| match &values[..] {
        [named] if named.is_kwargs() => format::percent(&python::str(text)?, named),
        _ => format::percent(&python::str(text)?, &python::tuple(values)),
    };
    let joined = |items: &Value, separator: Option<Value>, named: Kwargs| {
        let separator = separator.or(named.get("d")?).unwrap_or_default();
        let attribute: Option<Value> = named.get("attribute")?;
        named.assert_all_used()?;
        let text = |item: Value| match &attribute {
            Some(key) => python::str(&item.get_item(key)?),
            None => python::str(&item),
        };
        let texts = items.try_iter()?.map(text).collect::<Result<Vec<_>, _>>()?;
        Ok::<_, Error>(texts.join(&python::str(&separator)?))
    };
    table! {
        Glance: "length count" => len, "default d" => default, "first" => first, "last" => last,
            "attr" => attr, "bool" => bool;
        Linear: "string" => python::str, "tojson" => python::tojson, "safe" => on_text(1, safe),
            "escape e" => python::escape, "lower" => on_text(1, lower),
            "upper" => on_text(1, upper), "title" => on_text(1, title),
            "capitalize" => on_text(1, capitalize), "split" => split, "lines" => lines,
            "round" => round, "abs" => abs, "int" => int, "float" => float, "sum" => sum,
            "pprint" => python::pprint;
        PerItem: "list" => list, "items" => pairs, "reverse" => reverse, "map" => map,
            "select" => select, "reject" => reject, "selectattr" => selectattr,
            "rejectattr" => rejectattr;
        Product: "trim" => on_text(1, trim), "join" => joined, "min" => min, "max" => max,
            "sort" => sort, "dictsort" => sorted_pairs, "groupby" => groupby, "unique" => unique;
        Replace: "replace" => on_text(3, replace);
        Format: "format" => percent;
        Padding: "indent" => indent, "batch" => batch, "slice" => slice;
    }
}

/// A filter whose first `count` operands become text as they do in Python.
fn on_text<F, Rv, Args>(
    count: usize,
    filter: F,
) -> impl Fn(&State, Rest<Value>) -> Result<Value, Error>
where
    F: functions::Function<Rv, Args>,
    Rv: FunctionResult,
    Args: for<'a> FunctionArgs<'a>,
{
    let filter = Value::from_function(filter);
    move |state, Rest(mut all)| {
        for operand in all.iter_mut().take(count) {
            *operand = python::text(operand)?;
        }
        filter.call(state, &all)
    }
}

fn test_table() -> impl IntoIterator<Item = (Cost, &'static str, Value)> {
    use tests::*;
    // Where MiniJinja's answer is not Python's.
    let is_collection = |value: &Value| {
        use ValueKind::{Iterable, Map, Seq, String, Undefined};
        matches!(value.kind(), Iterable | Map | Seq | String | Undefined)
    };
    let divides = |number: i64, by: i64| match by {
        0 => Err(invalid("division by zero".into())),
        _ => Ok(number.wrapping_rem(by) == 0),
    };
    table! {
        Glance: "defined" => is_defined, "undefined" => is_undefined, "none" => is_none,
            "true" => is_true, "false" => is_false, "boolean" => is_boolean,
            "number" => is_number, "integer int" => is_integer, "float" => is_float,
            "string" => is_string, "mapping" => is_mapping, "iterable sequence" => is_collection,
            "safe escaped" => is_safe, "odd" => is_odd, "even" => is_even,
            "divisibleby" => divides, "filter" => is_filter, "test" => is_test;
        Linear: "eq equalto ==" => is_eq, "ne !=" => is_ne, "lt lessthan <" => is_lt,
            "le <=" => is_le, "gt greaterthan >" => is_gt, "ge >=" => is_ge, "in" => is_in,
            "sameas" => is_sameas, "lower" => is_lower, "upper" => is_upper,
            "startingwith" => is_startingwith, "endingwith" => is_endingwith;
    }
}

fn function_table() -> impl IntoIterator<Item = (Cost, &'static str, Value)> {
    let raise = |message: &Value| Err::<Value, _>(invalid(python::str(message)?));
    // MiniJinja's arithmetic overflows on larger numbers.
    let range = |first: i32, end: Option<i32>, step: Option<i32>| {
        functions::range(first as isize, end.map(|n| n as isize), step.map(|n| n as isize))
    };
    table! {
        Glance: "range" => range;
        Linear: "dict" => functions::dict, "namespace" => functions::namespace,
            "raise_exception" => raise, "strftime_now" => strftime_now;
    }
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| invalid(format!("{format:?} is not a time format")))?;
    Ok(text)
}

fn method_cost(name: &str) -> Cost {
    match name {
        "get" | "startswith" | "endswith" => Cost::Glance,
        "keys" | "values" | "items" => Cost::PerItem,
        "split" | "rsplit" | "find" | "rfind" | "removeprefix" | "removesuffix" => Cost::Linear,
        "replace" => Cost::Replace,
        "format" => Cost::Format,
        _ => Cost::Product,
    }
}

/// The methods of Python's strings, lists and dicts.
fn method(state: &State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    let other = || pycompat::unknown_method_callback(state, value, name, arguments);
    let Some(text) = value.as_str() else {
        return match name {
            "items" => Ok(python::dict_view(name, python::tuples(other()?)?)),
            "keys" | "values" => Ok(python::dict_view(name, other()?.try_iter()?.collect())),
            _ => other(),
        };
    };
    let part = || from_args::<(&str,)>(arguments).map(|(part,)| part);
    // Python counts characters, where pycompat counts bytes.
    let index = |offset: Option<usize>| offset.map_or(-1, |n| text[..n].chars().count() as i64);
    Ok(match name {
        "format" => format::braces(text, arguments)?.into(),
        "count" => text.matches(part()?).count().into(),
        "find" => index(text.find(part()?)).into(),
        "rfind" => index(text.rfind(part()?)).into(),
        "removeprefix" => text.strip_prefix(part()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(part()?).unwrap_or(text).into(),
        "rsplit" => {
            let (separator, cuts): (&str, Option<i64>) = from_args(arguments)?;
            let count = cuts.and_then(|n| usize::try_from(n).ok()).map_or(usize::MAX, |n| n + 1);
            let parts: Vec<_> = text.rsplitn(count, separator).collect();
            parts.into_iter().rev().collect()
        }
        _ => other()?,
    })
}
