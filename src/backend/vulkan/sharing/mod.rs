//! Decides which constants of a pipeline are compiled in, and which it reads as push constants.
//!
//! The plans of one graph at several sizes are a family. The first is specialized throughout. In a
//! later one, a `@varying` constant stays specialized only if every plan so far had that value in
//! that kernel. So a model's widths stay constants, its lengths do not, and the set of pipelines
//! stops growing. `Specialization` has the user's view of this.

#[cfg(test)]
mod tests;

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Mutex;

use super::cache::Cache;
use super::instance::lock;
use crate::compiler::plan::Plan;
use crate::compiler::shader::{Compiled, MAX_PUSHED, Override, Pipeline, Pushed};
use crate::error::Result;
use crate::limits::Limits;
use crate::options::Specialization;

/// How many variants a family remembers.
const MAX_VARIANTS: usize = 512;

/// All that determines a Vulkan pipeline.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Variant {
    /// Equal for kernels with equal SPIR-V.
    pub kernel: u64,
    /// By `SpecId`. Those that are `None` are pushed, in this order.
    pub constants: Vec<Option<u32>>,
    pub subgroup_size: Option<u32>,
    pub bindings: u32,
}

impl Variant {
    pub fn pushed_ids(&self) -> impl Iterator<Item = u32> {
        (0..).zip(&self.constants).filter(|(_, value)| value.is_none()).map(|(id, _)| id)
    }

    /// Whether this can do the work of a variant that pushes nothing.
    fn serves(&self, exact: &Self) -> bool {
        let mut pairs = self.constants.iter().zip(&exact.constants);
        (self.kernel, self.subgroup_size, self.bindings)
            == (exact.kernel, exact.subgroup_size, exact.bindings)
            && pairs.all(|(own, wanted)| own.is_none() || own == wanted)
    }
}

/// One of a plan's pipelines.
pub(super) struct Request<'a> {
    pub compiled: &'a Compiled,
    /// With all its constants.
    exact: Variant,
}

impl<'a> Request<'a> {
    /// `kernel` is as in `Variant`.
    pub fn new(
        compiled: &'a Compiled,
        kernel: u64,
        pipeline: &Pipeline,
        limits: &Limits,
    ) -> Result<Self> {
        let constants = compiled.specialize(pipeline, limits)?.into_iter().map(Some).collect();
        let Pipeline { subgroup_size, bindings, .. } = *pipeline;
        Ok(Self { compiled, exact: Variant { kernel, constants, subgroup_size, bindings } })
    }

    /// The push constants with which `variant` does this work.
    pub fn pushed_values(&self, variant: &Variant) -> Vec<u32> {
        variant.pushed_ids().filter_map(|id| self.exact.constants[id as usize]).collect()
    }

    /// Each `@varying` constant's `SpecId`, name and value.
    fn varying(&self) -> impl Iterator<Item = (usize, Name, u32)> {
        let all = self.compiled.constants.iter().zip(&self.exact.constants).enumerate();
        all.filter_map(|(id, (Override { name, pushed }, value))| {
            (*pushed == Pushed::IfShared)
                .then(|| Some((id, (self.compiled.name, name.clone()), (*value)?)))?
        })
    }

    fn pushing(&self, has_varied: impl Fn(&Name, u32) -> bool) -> Variant {
        let mut variant = self.exact.clone();
        let varied = self.varying().filter(|(_, name, value)| has_varied(name, *value));
        let all = self.compiled.constants.iter().enumerate();
        let always = all.filter(|(_, it)| it.pushed == Pushed::Always).map(|(id, _)| id);
        for id in always.chain(varied.map(|(id, ..)| id)).take(MAX_PUSHED) {
            variant.constants[id] = None;
        }
        variant
    }
}

/// Of a kernel, and of a constant in it.
type Name = (&'static str, String);

/// What one family's plans asked for.
#[derive(Default)]
struct History {
    /// The values that a constant had in every plan that used it.
    stable: HashMap<Name, HashSet<u32>>,
    variants: VecDeque<Variant>,
}

impl History {
    fn learn(&mut self, requests: &[Request<'_>]) {
        let mut seen = HashMap::<Name, HashSet<u32>>::new();
        for (_, name, value) in requests.iter().flat_map(Request::varying) {
            seen.entry(name).or_default().insert(value);
        }
        let is_first = self.variants.is_empty();
        let stable_anywhere: HashSet<u32> = self.stable.values().flatten().copied().collect();
        for (name, mut values) in seen {
            match self.stable.entry(name) {
                Entry::Occupied(known) => known.into_mut().retain(|value| values.contains(value)),
                // A new size class has brought a new kernel, whose sizes other kernels have had.
                Entry::Vacant(unknown) => {
                    values.retain(|value| is_first || stable_anywhere.contains(value));
                    unknown.insert(values);
                }
            }
        }
    }

    fn choose(&mut self, request: &Request<'_>) -> Variant {
        let known = self.variants.iter().filter(|known| known.serves(&request.exact));
        if let Some(best) = known.min_by_key(|known| known.pushed_ids().count()) {
            return best.clone();
        }
        let variant = request.pushing(|name, value| !self.stable[name].contains(&value));
        if self.variants.len() == MAX_VARIANTS {
            self.variants.pop_front();
        }
        self.variants.push_back(variant.clone());
        variant
    }
}

/// The families that a device has seen.
#[derive(Default)]
pub(super) struct Families(Cache<u64, Mutex<History>>);

impl Families {
    /// The variant for each of the plan's pipelines.
    pub fn choose(&self, plan: &Plan, requests: &[Request<'_>]) -> Result<Vec<Variant>> {
        let each = requests.iter();
        Ok(match plan.specialization {
            Specialization::Always | Specialization::First => {
                each.map(|request| request.pushing(|_, _| false)).collect()
            }
            Specialization::Never => each.map(|request| request.pushing(|_, _| true)).collect(),
            Specialization::Auto => {
                let history = self.0.get(&family(plan), || Ok(Mutex::default()))?;
                let mut history = lock(&history);
                history.learn(requests);
                each.map(|request| history.choose(request)).collect()
            }
        })
    }
}

/// A hash of what stays when a graph is built for other sizes. Graphs that collide are only slower.
fn family(plan: &Plan) -> u64 {
    let mut hasher = DefaultHasher::new();
    plan.inputs.iter().chain(&plan.outputs).for_each(|port| port.info.name.hash(&mut hasher));
    // Fusion decides the order of the weights.
    let mut shapes: Vec<_> = plan.weights.iter().map(|shard| &shard.info.shape[..]).collect();
    shapes.sort_unstable();
    shapes.hash(&mut hasher);
    hasher.finish()
}
