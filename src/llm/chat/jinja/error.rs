//! The error of a filter or an operator.

use minijinja::{Error, ErrorKind};

pub(super) fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}
