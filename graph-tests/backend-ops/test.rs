//! `backend-ops test`: runs each case on each tier, and compares it with the CPU reference.

use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::Instant;

use clap::{Args, ValueEnum};
use serde::Serialize;
use serde_json::json;
use vkgraph::{Device, DeviceId, Plan, Precision, Specialization};

use crate::case::{Case, Set};
use crate::data::Rng;
use crate::grad::{Bracket, brackets};
use crate::scene::{Data, Readback, Scene};
use crate::tier::Tier;
use crate::{Common, Outcome, print};

#[derive(Args)]
#[group(id = "test")]
pub struct Options {
    /// Every case, and not just the quick set
    #[arg(long)]
    full: bool,
    /// Only these tiers, separated by commas
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    tier: Vec<Tier>,
    /// Runs each case on only one of those, which its name chooses
    #[arg(long)]
    one_tier: bool,
    /// How many cases run at once [default: one for each core]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// Names each case before it runs, and reports passes too
    #[arg(short, long)]
    verbose: bool,
}

/// The outcome of one case on one tier.
#[derive(Serialize)]
struct Report {
    op: &'static str,
    case: String,
    tier: String,
    seconds: f64,
    /// The largest error, as a share of what is allowed.
    tolerance_used: Option<f64>,
    error: Option<String>,
    /// Under `--limits`, the clear error that a row or an image too large for a binding must get.
    refusal: Option<String>,
    command: String,
}

/// The tiers on which a case has one and the same plan.
struct Variant {
    tiers: Vec<Tier>,
    device: Device,
    /// The plan as JSON, or why there is none.
    identity: String,
}

struct Tester<'a> {
    common: &'a Common,
    options: &'a Options,
    device: Device,
    reference: Device,
}

pub fn run(common: &Common, options: &Options) -> Outcome {
    let cases = common.select(if options.full { &[Set::Quick, Set::Full] } else { &[Set::Quick] });
    run_cases(common, options, &cases)
}

pub fn run_cases(common: &Common, options: &Options, cases: &[Case]) -> Outcome {
    let reference = Tier::Exact.of(&Device::open(DeviceId::Cpu)?)?;
    // Size classes would give small cases only a few of the tiles.
    let device = common.open_device_with(Specialization::Always)?;
    let tester = Tester { common, options, device, reference };
    let jobs = options.jobs.or(thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get);

    let next = AtomicUsize::new(0);
    let mut reports = Vec::new();
    thread::scope(|scope| -> Outcome {
        let (sender, receiver) = mpsc::channel();
        for _ in 0..jobs.min(cases.len()) {
            let (sender, tester, next) = (sender.clone(), &tester, &next);
            scope.spawn(move || {
                while let Some(case) = cases.get(next.fetch_add(1, Ordering::Relaxed)) {
                    if sender.send(tester.test(case)).is_err() {
                        break;
                    }
                }
            });
        }
        drop(sender);
        for report in receiver.into_iter().flatten() {
            if !common.json && (options.verbose || report.tolerance_used.is_none()) {
                print(&report)?;
            }
            reports.push(report);
        }
        Ok(())
    })?;

    let failed = reports.iter().filter(|report| report.error.is_some()).count();
    let refused = reports.iter().filter(|report| report.refusal.is_some()).count();
    let passed = reports.len() - failed - refused;
    if common.json {
        reports.sort_by(|a, b| a.case.cmp(&b.case));
        print(
            json!({ "passed": passed, "failed": failed, "refused": refused, "results": reports }),
        )?;
    } else {
        let refusals = if refused > 0 { format!(", {refused} refused") } else { String::new() };
        print(format_args!("{passed} passed, {failed} failed{refusals}"))?;
    }
    match (passed, failed) {
        (0, 0) => Err("no case ran; `backend-ops support` lists the ops that have some".into()),
        (_, 0) => Ok(()),
        _ => Err("the device does not agree with the reference".into()),
    }
}

impl Tester<'_> {
    fn test(&self, case: &Case) -> Vec<Report> {
        if self.options.verbose {
            eprintln!("running {}", case.name);
        }
        let started = Instant::now();
        let reports = survive(|| {
            let scene = case.scene();
            let data = scene.data()?;
            let (expected, brackets) = match &case.differentiates {
                Some(forward) => {
                    (forward.expected_gradients(), brackets(case.op, forward, &self.reference)?)
                }
                None => (data.run(&mut data.compile(&scene.graph, &self.reference)?)?, Vec::new()),
            };
            if let Some(golden) = &case.golden {
                golden.check(&expected, &case.tolerance)?;
            }
            let test_variant = |variant: &Variant| {
                let started = Instant::now();
                let outcome = survive(|| variant.check(case, &scene, &data, &expected, &brackets));
                self.report(case, variant.tiers[0], started, outcome)
            };
            Ok(self.variants(case, &scene)?.iter().map(test_variant).collect())
        });
        reports.unwrap_or_else(|error| vec![self.report(case, Tier::Native, started, Err(error))])
    }

    fn variants(&self, case: &Case, scene: &Scene) -> Outcome<Vec<Variant>> {
        let mut variants: Vec<Variant> = Vec::new();
        for &tier in Tier::value_variants() {
            let device = case.restrict(&tier.of(&self.device)?)?;
            let identity = match device.info().id {
                // The CPU's exact tier is the reference itself, except for gradients.
                DeviceId::Cpu if tier == Tier::Exact && case.differentiates.is_none() => continue,
                DeviceId::Cpu => (tier == Tier::Exact).to_string(),
                _ => Plan::new(&scene.graph, device.limits(), device.options())
                    .map_or_else(|error| error.to_string(), |plan| plan.to_json()),
            };
            match variants.iter_mut().find(|variant| variant.identity == identity) {
                Some(same) => same.tiers.push(tier),
                None => variants.push(Variant { tiers: vec![tier], device, identity }),
            }
        }
        let wanted = &self.options.tier;
        variants
            .retain(|it| wanted.is_empty() || it.tiers.iter().any(|tier| wanted.contains(tier)));
        if self.options.one_tier && variants.len() > 1 {
            variants = vec![variants.swap_remove(Rng::new(&case.name).below(variants.len()))];
        }
        Ok(variants)
    }

    fn report(&self, case: &Case, tier: Tier, started: Instant, outcome: Outcome<f64>) -> Report {
        let (name, tier) = (&case.name, tier.name());
        let full = if case.set == Set::Full { " --full" } else { "" };
        let mode = if case.differentiates.is_some() { "grad" } else { "test" };
        let device = self.common.device_arguments(&self.device);
        let tolerance_used = outcome.as_ref().ok().copied();
        let error = outcome.err().map(|error| error.to_string());
        let is_lowered =
            self.common.limits.as_ref().is_some_and(|it| it.contains("max_binding_bytes"));
        let refusal = error.clone().filter(|it| is_lowered && it.contains("not fit in a binding"));
        Report {
            op: case.op,
            case: name.clone(),
            command: format!("backend-ops {mode} {device}{full} --tier {tier} --case '{name}'"),
            tier,
            seconds: started.elapsed().as_secs_f64(),
            tolerance_used,
            error: error.filter(|_| refusal.is_none()),
            refusal,
        }
    }
}

impl Variant {
    /// Returns the share of the tolerance that was used.
    fn check(
        &self,
        case: &Case,
        scene: &Scene,
        data: &Data,
        expected: &[Readback],
        brackets: &[Bracket],
    ) -> Outcome<f64> {
        let is_exact = self.tiers.contains(&Tier::Exact);
        let precision = if is_exact { Precision::Exact } else { Precision::MatchWeights };
        let tolerance = case.tolerance.on(&self.device);
        let compare = |results: &[Readback]| -> Result<f64, String> {
            let mut pairs = results.iter().zip(expected);
            pairs.try_fold(0.0, |used, (got, want)| {
                Ok(tolerance.check(got, want, precision)?.max(used))
            })
        };

        let mut options = self.device.options().clone();
        options.guards = true;
        let mut program = data.compile(&scene.graph, &self.device.with_options(options.clone()))?;
        let results = data.run(&mut program)?;
        let used = compare(&results)?;
        brackets.iter().try_for_each(|bracket| bracket.check(&results))?;
        let same_bits = |others: Vec<Readback>, when: &str, any_nan: bool| {
            for (first, second) in results.iter().zip(others) {
                let mut pairs = first.values.iter().zip(&second.values);
                if !pairs
                    .all(|(a, b)| a.to_bits() == b.to_bits() || any_nan && a.is_nan() && b.is_nan())
                {
                    return Err(format!("{} differs {when}", first.info));
                }
            }
            Ok(())
        };
        same_bits(data.run(&mut program)?, "when the program runs again", false)?;
        if options.specialization == Specialization::Never {
            options.specialization = Specialization::First;
            let mut exact = data.compile(&scene.graph, &self.device.with_options(options))?;
            // Vulkan leaves the sign and the payload of a NaN to the driver.
            same_bits(data.run(&mut exact)?, "on specialized pipelines", true)?;
        }

        let Some(plan) = program.plan() else { return Ok(used) };
        if self.device.options().fusion {
            case.check_fusions(plan, self.device.limits(), data.largest())?;
        }
        // Guards give each tensor its own memory, which hides faults in the reuse of it.
        if plan.dispatches() > 1 {
            drop(program);
            let results = data.run(&mut data.compile(&scene.graph, &self.device)?)?;
            compare(&results).map_err(|error| format!("without guards, {error}"))?;
        }
        Ok(used)
    }
}

/// Makes a panic the failure of one case, so that the others still run.
fn survive<T>(work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
        Err(format!("panicked: {text}").into())
    })
}

impl std::fmt::Display for Report {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { case, tier, seconds, command, .. } = self;
        if let Some(refusal) = &self.refusal {
            return write!(f, "refused {case} [{tier}]: {refusal}");
        }
        match &self.error {
            Some(error) => {
                let error = error.replace('\n', "\n  ");
                write!(f, "FAILED {case} [{tier}]\n  {error}\n  repeat: {command}")
            }
            None => {
                let used = self.tolerance_used.unwrap_or(0.0) * 100.0;
                write!(f, "ok {case} [{tier}]: {used:.0}% of the tolerance, {seconds:.2} s")
            }
        }
    }
}
