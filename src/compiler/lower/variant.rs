//! Choosing among the tile and workgroup shapes that suit a problem.

use std::sync::Arc;

use super::launch::Tunable;
use super::lowerer::Lowerer;
use crate::options::{Options, Specialization};

/// Every combination of one value from each list.
pub(super) fn combinations<const N: usize>(values: [&[u32]; N]) -> impl Iterator<Item = [u32; N]> {
    (0..values.iter().map(|list| list.len()).product()).map(move |mut index: usize| {
        values.map(|list| {
            let value = list[index % list.len()];
            index /= list.len();
            value
        })
    })
}

/// The variants in order of rising `penalty`, which is `None` for those that cannot run.
pub(super) fn ranked<const N: usize>(
    variants: impl Iterator<Item = [u32; N]>,
    penalty: impl Fn([u32; N]) -> Option<f64>,
) -> Vec<[u32; N]> {
    let mut scored: Vec<_> = variants.filter_map(|v| Some((penalty(v)?, v))).collect();
    scored.sort_by(|a, b| a.0.total_cmp(&b.0));
    scored.into_iter().map(|(_, variant)| variant).collect()
}

/// If so, launches that are short anyway choose their tiles, teams and loads by size class. Each
/// choice is a pipeline, which costs far more to build than it saves.
pub(super) fn may_share_pipelines(options: &Options) -> bool {
    options.specialization != Specialization::Always
}

/// How many doublings lie between two sizes.
pub(super) fn distance(a: impl Into<f64>, b: impl Into<f64>) -> f64 {
    (a.into() / b.into()).log2().abs()
}

/// The first of the variants that share the most settings with `tuned`. A file may hold a variant that
/// its kernel no longer has.
fn nearest(variants: &[String], tuned: &str) -> usize {
    let differences = |variant: &String| {
        variant.split(' ').filter(|setting| tuned.split(' ').all(|it| it != *setting)).count()
    };
    (0..variants.len()).min_by_key(|&index| differences(&variants[index])).unwrap_or(0)
}

impl Lowerer<'_> {
    /// The candidate that is nearest to the tuned variant for `key`, or else the first.
    ///
    /// `key` must determine the candidates. There is none to return only if there are none.
    pub(super) fn choose<const N: usize>(
        &mut self,
        key: String,
        fields: [&str; N],
        candidates: impl FnOnce() -> Vec<[u32; N]>,
    ) -> Option<([u32; N], Tunable)> {
        if !self.choices.0.contains_key(&key) {
            let candidates = candidates();
            let spell = |variant: &[u32; N]| {
                let settings =
                    fields.iter().zip(variant).map(|(field, value)| format!("{field}={value}"));
                settings.collect::<Vec<_>>().join(" ")
            };
            let variants: Arc<[String]> = candidates.iter().map(spell).collect();
            let tuned = self.options.tuning.0.get(&key);
            let index = tuned.map_or(0, |tuned| nearest(&variants, tuned));
            let tunable = Tunable { key: key.as_str().into(), variants, is_follow_up: false };
            self.choices.0.insert(key.clone(), (candidates.get(index)?.to_vec(), tunable));
        }
        let (variant, tunable) = &self.choices.0[&key];
        Some((variant[..].try_into().ok()?, tunable.clone()))
    }
}
