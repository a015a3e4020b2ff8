//! Weights that were rotated by a Hadamard transform to quantize better (`prism.hadamard.*`).
//!
//! Such a matrix expects its input with some signs flipped, and then transformed in blocks. The
//! rows of a rotated embedding table take the same two steps in reverse.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, HashSet};

use crate::gguf::Metadata;
use crate::{Error, Result, Tensor};

pub(super) struct Hadamard<'m> {
    metadata: &'m Metadata,
    block_len: usize,
    /// The signs for inputs of each width. `None` if all are positive.
    signs: Option<HashMap<usize, Vec<f32>>>,
    matrices: HashSet<&'m str>,
    tables: HashSet<&'m str>,
    /// Whether a delta net's output matrix has the heads that share a key side by side.
    pub groups_heads: bool,
    unapplied: RefCell<BTreeSet<String>>,
}

fn key(name: &str) -> String {
    format!("prism.hadamard.{name}")
}

impl<'m> Hadamard<'m> {
    pub fn read(metadata: &'m Metadata) -> Result<Self> {
        let names =
            |name| metadata.optional::<Vec<&str>>(&key(name)).map(Option::unwrap_or_default);
        let (matrices, tables) = (names("weight_names")?, names("inverse_weight_names")?);
        let mut hadamard = Self {
            metadata,
            block_len: 1,
            signs: None,
            groups_heads: metadata.optional(&key("gdn_v_grouped"))?.unwrap_or(false),
            unapplied: RefCell::new(
                matrices.iter().chain(&tables).map(|&name| name.into()).collect(),
            ),
            matrices: matrices.into_iter().collect(),
            tables: tables.into_iter().collect(),
        };
        if metadata.get(&key("version")).is_some() || !hadamard.unapplied.borrow().is_empty() {
            hadamard.read_transform()?;
        }
        Ok(hadamard)
    }

    fn read_transform(&mut self) -> Result<()> {
        let metadata = self.metadata;
        let version: u32 = metadata.required(&key("version"))?;
        if !(1..=2).contains(&version) {
            return Err(self.error("version", format!("is {version}, not 1 or 2")));
        }
        let one_of = |name, known: &[&str]| match metadata.required(&key(name))? {
            found if known.contains(&found) => Ok(found),
            found => Err(self.error(name, format!("is {found:?}, not {}", known.join(" or ")))),
        };
        one_of("transform", &["normalized-sylvester-walsh-hadamard"])?;
        one_of("axis", &["input-last-dimension"])?;
        if one_of("sign_mode", &["identity", "explicit"])? == "explicit" {
            let values: Vec<f32> = metadata.required(&key("sign_values"))?;
            let (mut rest, mut signs) = (&values[..], HashMap::new());
            for width in metadata.required::<Vec<usize>>(&key("sign_widths"))? {
                let own = rest.split_off(..width);
                let own = own.filter(|own| own.iter().all(|sign| sign.abs() == 1.0));
                let wrong = || self.error("sign_values", "must have 1 or -1 for each input");
                signs.insert(width, own.ok_or_else(wrong)?.to_vec());
            }
            self.signs = Some(signs);
        }
        self.block_len = metadata.required(&key("block_size"))?;
        Ok(())
    }

    /// Whether the tensor with this name is rotated.
    pub fn rotates(&self, name: &str) -> bool {
        self.matrices.contains(name) || self.tables.contains(name)
    }

    /// `x` as the matrix with this name expects it.
    pub fn input<'g>(&self, matrix: &str, x: Tensor<'g>) -> Result<Tensor<'g>> {
        if !self.rotates(matrix) {
            return Ok(x);
        }
        self.unapplied.borrow_mut().remove(matrix);
        self.transform(self.flip_signs(x)?)
    }

    /// The vectors that these rows of a table stand for.
    pub fn restore<'g>(&self, table: &str, rows: Tensor<'g>) -> Result<Tensor<'g>> {
        if !self.tables.contains(table) {
            return Ok(rows);
        }
        self.unapplied.borrow_mut().remove(table);
        self.flip_signs(self.transform(rows)?)
    }

    pub fn check_all_are_applied(&self) -> Result<()> {
        self.unapplied.borrow().first().map_or(Ok(()), |name| {
            let list =
                if self.tables.contains(&**name) { "inverse_weight_names" } else { "weight_names" };
            Err(self.error(list, format!("holds {name:?}, which is no matrix that can be rotated")))
        })
    }

    fn transform<'g>(&self, x: Tensor<'g>) -> Result<Tensor<'g>> {
        let (len, width) = (self.block_len, x.extent(-1));
        if !len.is_power_of_two() || !width.is_multiple_of(len) {
            let complaint = format!("is {len}, but must be a power of two that divides {width}");
            return Err(self.error("block_size", complaint));
        }
        Ok(x.reshape([x.shape().elements() / len, len]).fwht().reshape(x.shape()))
    }

    fn flip_signs<'g>(&self, x: Tensor<'g>) -> Result<Tensor<'g>> {
        let (Some(signs), width) = (&self.signs, x.extent(-1)) else { return Ok(x) };
        let missing = || self.error("sign_widths", format!("lacks the width {width}"));
        Ok(x * x.graph().constant(signs.get(&width).ok_or_else(missing)?, [width]))
    }

    fn error(&self, name: &str, complaint: impl std::fmt::Display) -> Error {
        self.metadata.error(&key(name), complaint)
    }
}
