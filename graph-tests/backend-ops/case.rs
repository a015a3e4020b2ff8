//! A case: a named graph with its data, and what is expected of it.

use std::fmt::Display;
use std::sync::Arc;

use vkgraph::{DType, Device, Limits, Plan};

use crate::compare::Tolerance;
use crate::golden::Golden;
use crate::scene::Scene;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Set {
    Quick,
    /// Added by `--full`.
    Full,
    /// Timed, and not compared.
    Perf,
}

pub struct Case {
    pub op: &'static str,
    /// Starts with the op, and seeds the data.
    pub name: String,
    pub set: Set,
    pub tolerance: Tolerance,
    /// If the case is a chain of equal steps, how many. Its time is then that of one.
    pub links: Option<usize>,
    /// What PyTorch makes of the same inputs.
    pub golden: Option<Arc<Golden>>,
    /// The golden case whose gradients are this one's outputs.
    pub differentiates: Option<Arc<Golden>>,
    build: Box<dyn Fn(&Scene) + Send + Sync>,
    limits: String,
    /// The most dispatches and milliseconds.
    segments: (usize, f64),
    fusions: Vec<&'static str>,
    declined: Vec<&'static str>,
    dispatches: Option<usize>,
}

#[derive(Default)]
pub struct Suite {
    pub cases: Vec<Case>,
}

impl Suite {
    /// Adds a case to the quick set, to be compared at `f32` accuracy.
    pub fn case(
        &mut self,
        op: &'static str,
        name: impl Display,
        build: impl Fn(&Scene) + Send + Sync + 'static,
    ) -> &mut Case {
        self.cases.push_mut(Case {
            op,
            name: format!("{op} {name}").to_lowercase(),
            set: Set::Quick,
            tolerance: Tolerance::default(),
            links: None,
            golden: None,
            differentiates: None,
            build: Box::new(build),
            limits: String::new(),
            segments: (usize::MAX, f64::INFINITY),
            fusions: Vec::new(),
            declined: Vec::new(),
            dispatches: None,
        })
    }
}

impl Case {
    pub fn set(&mut self, set: Set) -> &mut Self {
        self.set = set;
        self
    }

    pub fn full(&mut self) -> &mut Self {
        self.set(Set::Full)
    }

    pub fn quick_if(&mut self, quick: bool) -> &mut Self {
        self.set(if quick { Set::Quick } else { Set::Full })
    }

    /// Nothing is rounded, or only in the one way that the op prescribes.
    pub fn exact(&mut self) -> &mut Self {
        self.tolerance.exact = true;
        self
    }

    /// Outputs are sums, whose error follows the size of their terms and not their own.
    pub fn sums(&mut self) -> &mut Self {
        self.tolerance.sums = true;
        self
    }

    /// Outputs are sums of products with data of this type, which the other factor may match.
    pub fn factors(&mut self, dtype: DType) -> &mut Self {
        self.tolerance.factors.push(dtype);
        self.sums()
    }

    /// Beside quantized data, the activations of one or two tokens keep 16 bits, except on the CPU.
    pub fn tokens(&mut self, count: usize) -> &mut Self {
        self.tolerance.tokens = Some(count);
        self
    }

    /// An output depends on this many rounded results, in a chain or multiplied together.
    pub fn stages(&mut self, stages: u32) -> &mut Self {
        self.tolerance.stages = stages;
        self
    }

    /// An intermediate is stored in this type, where the least error may tip its rounding.
    pub fn through(&mut self, dtype: DType) -> &mut Self {
        self.tolerance.intermediate = Some(dtype);
        self
    }

    /// The terms of the sums have about this size, however small the outputs are.
    pub fn terms(&mut self, size: f64) -> &mut Self {
        self.tolerance.least_scale = size;
        self.sums()
    }

    /// Lowers the limits of every tier, and says so in the name.
    pub fn limits(&mut self, list: &str) -> &mut Self {
        self.name = format!("{} {list}", self.name);
        self.limits = list.to_owned();
        self
    }

    pub fn segments(&mut self, max_dispatches: usize, max_ms: f64) -> &mut Self {
        self.segments = (max_dispatches, max_ms);
        self
    }

    /// A fusion rule whose name starts like this must match.
    pub fn fuses(&mut self, prefix: &'static str) -> &mut Self {
        self.fusions.push(prefix);
        self
    }

    /// No fusion rule whose name starts like this may match.
    pub fn declines(&mut self, prefix: &'static str) -> &mut Self {
        self.declined.push(prefix);
        self
    }

    /// The plan has so many dispatches, on a device with bindings enough for ggml's fusions.
    pub fn dispatches(&mut self, count: usize) -> &mut Self {
        self.dispatches = Some(count);
        self
    }

    pub fn scene(&self) -> Scene {
        let scene = Scene::new(&self.name, self.set == Set::Perf);
        // Cases test what kernels do past the end too, since splitting relies on it.
        scene.graph.without_index_checks(|| (self.build)(&scene));
        scene
    }

    /// The device under this case's own limits.
    pub fn restrict(&self, device: &Device) -> vkgraph::Result<Device> {
        let mut options = device.options().clone();
        options.max_segment_dispatches = options.max_segment_dispatches.min(self.segments.0);
        options.max_segment_ms = options.max_segment_ms.min(self.segments.1);
        Ok(device.with_limits(&self.limits)?.with_options(options))
    }

    /// `largest` is the size of the largest tensor that the case starts from.
    pub fn check_fusions(&self, plan: &Plan, limits: &Limits, largest: u64) -> Result<(), String> {
        let fired: Vec<&str> = plan.fusions().map(|(rule, _)| rule).collect();
        let is_declined = |rule: &&&str| self.declined.iter().any(|it| rule.starts_with(it));
        if let Some(rule) = fired.iter().find(is_declined) {
            return Err(format!("the fusion rule {rule} must not match"));
        }
        // A node that `--limits` splits is not fused.
        if self.limits.is_empty() && largest > limits.max_binding_bytes {
            return Ok(());
        }
        let (found, wanted) = (plan.dispatches(), self.dispatches);
        if let Some(wanted) = wanted.filter(|&it| it != found && limits.max_bindings >= 12) {
            return Err(format!("{found} dispatches are left by {fired:?}, not {wanted}"));
        }
        let is_missing = |prefix: &&&str| !fired.iter().any(|rule| rule.starts_with(**prefix));
        match self.fusions.iter().find(is_missing) {
            Some(prefix) => Err(format!("no fusion rule named {prefix}* matched, only {fired:?}")),
            None => Ok(()),
        }
    }
}
