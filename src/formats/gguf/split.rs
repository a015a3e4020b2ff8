//! Models that are split over files named `NAME-00001-of-00003.gguf` and so on.
//!
//! The first part holds the metadata. Every part holds some of the tensors, and its own number.

use std::path::{Path, PathBuf};

use super::header::{Header, MAX_TENSORS};
use super::metadata::Metadata;
use crate::error::{Error, Result};
use crate::formats::mapping::map;
use crate::formats::tensor_map::TensorMap;

pub(super) const NUMBER_KEY: &str = "split.no";
pub(super) const COUNT_KEY: &str = "split.count";
pub(super) const TENSORS_KEY: &str = "split.tensors.count";

/// Given the metadata and the tensors of a file, adds those of the other parts if it has any.
pub(super) fn add_later_parts(first: &Metadata, tensors: &mut TensorMap) -> Result<()> {
    let path = &tensors.path().to_owned();
    let (number, count) = position(first)?;
    if count <= 1 {
        return Ok(());
    }
    if number != 1 {
        let name = label(1, count);
        let message = format!("this is part {number} of {count}; open the first part, *{name}*");
        return Err(Error::format(path, message));
    }
    let total: usize = first.required(TENSORS_KEY)?;
    if total > MAX_TENSORS {
        return Err(first.error(TENSORS_KEY, format!("is over the limit of {MAX_TENSORS}")));
    }

    for number in 2..=count {
        let part = sibling(path, number, count)?;
        let file = map(&part)?;
        let header = Header::read(&part, &file)?;
        let same_total = header.metadata.optional(TENSORS_KEY)?.is_none_or(|n: usize| n == total);
        if position(&header.metadata)? != (number, count) || !same_total {
            let message = format!("this is not part {number} of {count} of {}", path.display());
            return Err(Error::format(&part, message));
        }
        tensors.add_file(&part, file, header.tensors)?;
        if tensors.tensors().len() > total {
            break;
        }
    }
    match tensors.tensors().len() {
        found if found == total => Ok(()),
        found => Err(first.error(TENSORS_KEY, format!("is {total}, but the parts hold {found}"))),
    }
}

/// A part's number, from 1, and the number of parts.
fn position(metadata: &Metadata) -> Result<(u32, u32)> {
    let read = |key| metadata.optional::<u16>(key).map(|n| u32::from(n.unwrap_or(0)));
    Ok((read(NUMBER_KEY)? + 1, read(COUNT_KEY)?))
}

fn label(number: u32, count: u32) -> String {
    format!("-{number:05}-of-{count:05}")
}

/// The path of a later part, which must exist.
fn sibling(first: &Path, number: u32, count: u32) -> Result<PathBuf> {
    let first_label = label(1, count);
    let name = first.file_name().and_then(|name| name.to_str());
    let Some((before, after)) = name.and_then(|name| name.rsplit_once(&first_label)) else {
        let message = format!(
            "this is part 1 of {count}, but the others cannot be found unless its name contains \
             {first_label}"
        );
        return Err(Error::format(first, message));
    };
    let name = format!("{before}{}{after}", label(number, count));
    let path = first.with_file_name(&name);
    if !path.exists() {
        let message = format!("part {number} of {count} is missing; put {name} in the same folder");
        return Err(Error::format(first, message));
    }
    Ok(path)
}
