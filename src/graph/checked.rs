//! How rules about graphs report what is wrong.

/// The outcome of a shape rule: the error says what is wrong with the operands.
pub(crate) type Checked<T> = Result<T, String>;

/// Leaves a shape rule with a message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($message)+));
        }
    };
}
pub(crate) use require;

/// A variant's name as saved graphs and messages spell it: `LessEqual` is `less_equal`, and
/// `Arg(0)` is `arg0`.
pub(super) fn snake_case(variant: &impl std::fmt::Debug) -> String {
    let mut name = String::new();
    for c in format!("{variant:?}").chars().filter(char::is_ascii_alphanumeric) {
        name.extend((c.is_ascii_uppercase() && !name.is_empty()).then_some('_'));
        name.push(c.to_ascii_lowercase());
    }
    name
}
